# Every epoch, for about 5 % of the training's work. On short epochs the classes take turns.
trainer:
  callbacks:
    - class_path: conceptwatch.ContextBiasMonitor
      init_args:
        budget: 0.05
