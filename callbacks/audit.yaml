# A release check: `validate` fails if a class has an alert.
trainer:
  callbacks:
    - class_path: conceptwatch.ContextBiasMonitor
      init_args:
        objects_per_class: 60
        max_swaps: 1280
        memory_gb: 8
        fail_on_alert: true
        budget: null
    - class_path: conceptwatch.FaithfulnessMonitor
      init_args:
        objects: 48
        budget: null
    - class_path: conceptwatch.CAMMonitor
      init_args:
        images: 16
