# Removes each context bias that the monitor finds. This one changes training.
trainer:
  callbacks:
    - class_path: conceptwatch.ContextBiasMonitor
    - class_path: conceptwatch.ContextDebiasing
