# A detector of one class in aerial tiles, where no image lacks the class and swaps cannot help.
trainer:
  callbacks:
    - class_path: conceptwatch.CAMMonitor
      init_args:
        methods: [crown_cam, score_cam, eigen_cam]
        images: 2
        every_n_epochs: 5
