"""Runs monitors over a plain network and a data loader."""

import lightning


class Watched(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def validation_step(self, batch):
        pass


class Idle(Watched):
    """Its training does nothing."""

    def training_step(self, batch):
        pass

    def configure_optimizers(self):
        pass


def validate(net, batches, *monitors, logger=False, **options) -> dict[str, float]:
    trainer = lightning.Trainer(
        callbacks=list(monitors), logger=logger, devices=1, enable_progress_bar=False, **options
    )
    return trainer.validate(Watched(net), batches, verbose=False)[0]
