defaults:
  - default

accelerator: cuda # an error where there is none
