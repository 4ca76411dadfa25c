seed: 0
data:
  source: ring
  conditional: true
process:
  name: vp
  beta_min: 0.1
  beta_max: 20.0
  t_min: 0.001
  t_max: 1.0
network:
  name: mlp
  width: 8
  depth: 1
  dropout: 0.0
  activation: silu
predicts: v
train:
  steps: 6
  batch_size: 4
  learning_rate: 0.02
  warmup_steps: 0
  decay_steps: null
  weight_decay: 0.0
  clip_norm: 1.0
  ema:
  - 0.999
  - 0.05
  label_dropout: 0.1
  checkpoint_every: 2000
  keep: 3
  log_every: 3
compare:
  samplers:
  - sde
  - euler-maruyama
  - ode
  - ddpm
  - ddpm:variance=large
  - ddim
  - f-pndm
  - s-pndm
  - plms
  - prk
  - fon
  nfe: null
  tolerances:
  - 0.1
  - 0.01
  - 0.001
  reference_tolerance: null
  'n': null
  batch_size: null
