# yaml-language-server: $schema=config.schema.json
# A speech model in vall-e's layout: ckpt/NAME/TAG/state.sft, beside the file `latest`.
# What it says is kept in results/<run>/eval-results-<step>/speech/files/.
output: results

checkpoints:
  - path: training/ckpt
    model:
      factory: configs/speech.py:build

tasks:
  speech:
    type: python
    function: configs/speech.py:evaluate
    options: { folder: data/speech } # NAME.wav (16-bit mono) beside NAME.txt
    depends_on: data/speech
  trainer:
    type: logged

primary: speech/spectral_loss
