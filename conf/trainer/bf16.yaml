defaults:
  - default

precision: bf16-mixed
