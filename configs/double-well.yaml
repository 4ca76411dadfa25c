# A drift that is not linear: the score is learnt by sliced score matching, and diffrax reverses it.
data:
  source: moons
process:
  name: double-well
network:
  name: mlp
predicts: score
train:
  steps: 3000
  batch_size: 512
  learning_rate: 3e-3
  decay_steps: 3000
  checkpoint_every: 1000
compare:
  samplers: [sde, ode]
  nfe: [100, 200, 400]
