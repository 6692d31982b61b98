from conceptwatch.distributed import Ranks
from conceptwatch.model import read_inputs
from conceptwatch.sampling.fingerprint import fingerprints
from conceptwatch.sampling.sampler import Sampler
from conceptwatch.sampling.store import ImageStore


def sample_of(model, images, targets, num_classes, task=None):
    """The frozen model, and a sample that has all these images."""
    frozen, batch = read_inputs(model, images, targets, task)
    batch, sampler = frozen.task.annotate(batch, num_classes), Sampler(len(batch), ImageStore(1))
    sampler.add(fingerprints(batch), batch, names=[str(place) for place in range(len(batch))])
    return frozen, sampler.sample(batch.device, Ranks())
