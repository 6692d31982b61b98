# For about 5 % of the training's time. On short epochs it skips validations.
trainer:
  callbacks:
    - class_path: conceptwatch.ContextBiasMonitor
      init_args:
        budget: 0.05
