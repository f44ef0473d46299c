# yaml-language-server: $schema=config.schema.json
# A Lightning model with a metric of its own. The factory builds it from the hyperparameters that
# `save_hyperparameters` put in each checkpoint, and ckpteval loads the weights into it.
output: results

checkpoints:
  - path: lightning_logs
    model:
      factory: configs/regressor.py:build

tasks:
  held_out:
    type: python
    function: configs/regressor.py:evaluate
    options: { points: 200 }
  trainer:
    type: logged # the score that ModelCheckpoint monitors

primary: held_out/mae
