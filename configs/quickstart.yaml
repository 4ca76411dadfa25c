# Eight Gaussians on a ring, learnt by a small MLP. It needs no download.
data:
  source: ring
process:
  name: vp
network:
  name: mlp
train:
  steps: 4000
  batch_size: 256
  learning_rate: 2e-3
  checkpoint_every: 2000
