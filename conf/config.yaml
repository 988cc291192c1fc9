# docs/configuration.md explains each key. A null is found out or assumed, and the report says which.
defaults:
  - _self_
  - attack: pgd
  - network: auto
  - demo: null
  - experiment: null
  - override hydra/job_logging: none

task: attack
seed: 0
output_dir: null
overwrite: false
device: auto

# What the attacker wants. Each kind of network has its own goals.
goal: null
# With false, a query attack does not try to decompile.
recover: true

target:
  path: null
  entry: null
  input_shape: null
  graph: null
  weights: null
  args: null
  setup: null
  call: null
  member: null

# The second network of diff. It takes every key of target.
against:
  path: null

# The folder of an earlier run, for replay, patch and export.
run: null

# A target to build when target.path is not given.
demo: null

data:
  path: null
  labels: null
  ignore_labels: false
  class_names: null
  limit: 128
  fit: null
  resize: null
  layout: null
  bgr: null
  scale: null
  mean: null
  std: null
  # For inputs that are not pictures.
  kind: null
  range: null
  budget: null
  frozen: null
  integer: null
  feature_axis: null

# Pretrained timm classifiers with the target's classes.
judge: null
surrogate: null

# For assess.
fail_on: null
assess:
  seconds: 240
  budgets: null

# For patch: an edited model.safetensors.
patch:
  weights: null

# For harden, which trains against attack.eps.
harden:
  trainer: pgd
  steps: 800
  batch_size: 64
  rate: 0.05
  attack_steps: 5
  beta: 3
  holdout: 0.2
  max_drop: 0.05
  inputs: 40
  queries: 200

# For explain.
kernel: null
lines: 40

recompile:
  cpu: x86-64

hydra:
  output_subdir: null
  job:
    chdir: false
