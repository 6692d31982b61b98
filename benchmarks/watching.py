"""Runs monitors over a plain network and a data loader."""

import lightning


class Watched(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def validation_step(self, batch):
        pass


class Idle(Watched):
    """Its training does nothing, but earns the monitors the same budget."""

    def training_step(self, batch):
        pass

    def configure_optimizers(self):
        pass


class OneEpoch(lightning.Callback):
    """Stops a longer run. Its last epoch would draw every class, and allow more swaps."""

    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = True


def validate(net, batches, *monitors, logger=False, **options) -> dict[str, float]:
    trainer = lightning.Trainer(
        callbacks=list(monitors), logger=logger, devices=1, enable_progress_bar=False, **options
    )
    return trainer.validate(Watched(net), batches, verbose=False)[0]
