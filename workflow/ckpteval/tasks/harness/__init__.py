"""Tasks of lm-evaluation-harness, answered by ckpteval's engine."""
