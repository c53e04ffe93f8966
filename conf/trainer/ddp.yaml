defaults:
  - default

devices: auto # every GPU of the node
strategy: ddp
