seed_everything: 0
model:
  widths: {signs: 2, largest: 3}
  tasks:
    - class_path: lightning_devmove.BinaryTask
      init_args:
        name: signs
        columns: [first, second]
        pos_weight: 1.5
        metrics:
          auroc: {class_path: torchmetrics.classification.BinaryAUROC}
    - class_path: lightning_devmove.MulticlassTask
      init_args:
        name: largest
        weight: 0.5
        class_weight: [1, 1, 2]
        classes: [first, second, third]
        metrics:
          recall:
            class_path: torchmetrics.classification.MulticlassRecall
            init_args: {num_classes: 3, average: none}
    - class_path: lightning_devmove.LossTask
      init_args: {name: penalty, reduction: sum, weight: 0.01}
optimizer:
  class_path: torch.optim.AdamW
  init_args: {lr: 0.05}
trainer:
  max_epochs: 3
  accumulate_grad_batches: 2
  plugins:
    - class_path: lightning_devmove.MasterWeightsPrecision
      init_args: {dtype: float16}
  callbacks:
    - class_path: lightning_devmove.BatchTransfer
      init_args: {on_overflow: clamp, keep_dtype: [signs]}
    - class_path: lightning_devmove.PredictionCollector
    - class_path: lightning_devmove.LossScaleGuard
    - class_path: lightning_devmove.TransferMonitor
