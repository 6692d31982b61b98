# The sample sizes and methods of the L-CRP and Crown-CAM papers, for a detector. It takes hours.
trainer:
  callbacks:
    - class_path: conceptwatch.ContextBiasMonitor
      init_args:
        rule:
          class_path: conceptwatch.Rule
          init_args:
            sums: norm
        objects_per_class: 15
        sensitivity: true
        swaps: false
        budget: null
    - class_path: conceptwatch.FaithfulnessMonitor
      init_args:
        objects: 100
        steps: null
        budget: null
    - class_path: conceptwatch.CAMMonitor
      init_args:
        methods: [crown_cam, score_cam, augmented_score_cam, eigen_cam]
        channels: null
        budget: null
