"""What a GPU needs: exact arithmetic, batches that fit, and few waits for the host."""

import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import backends, nn
from torch.utils._python_dispatch import TorchDispatchMode

import conceptwatch as cw
from benchmarks.counts import Reads
from conceptwatch.model import read_inputs
from conceptwatch.relevance import graph
from conceptwatch.relevance.recording import record
from conceptwatch.tracing.tape import Node, ancestry
from conceptwatch.tracing.thrift import Thrift
from tests.bias import worlds
from tests.networks import Lambda, Skips, conv, plain, stripes

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def precisions():
    return backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision


@pytest.fixture(params=["set_float32_matmul_precision", "fp32_precision"])
def tf32(request, monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(backends.cudnn, "allow_tf32", True)
    if request.param == "fp32_precision":
        backends.cuda.matmul.fp32_precision = "tf32"
    else:
        torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("rule", ["gamma", "epsilon", "gradient"])
@pytest.mark.parametrize("function", [cw.explain, cw.flip_curves])
def test_tf32_is_off_for_signed_rules_and_as_before_afterwards(tf32, function, rule):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "convolution" in str(operation):
                seen.add(precisions())
            return operation(*args, **kwargs or {})

    seen = set()
    with Watcher():
        function(Skips(), *stripes(2), None, rule)
    assert seen == {("ieee", "ieee")} and precisions() == ("tf32", "tf32")


def test_a_model_may_use_the_older_flags():
    def forward(images, net):
        with backends.cudnn.flags(enabled=False):
            seen.append(backends.cuda.matmul.allow_tf32)
            return net(images)

    seen = []
    torch.set_float32_matmul_precision("high")
    try:
        cw.explain(Lambda(forward, Skips()), *stripes(1), rule="epsilon")
        assert not any(seen) and backends.cuda.matmul.allow_tf32 and backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_group_norm_gets_the_only_layout_that_a_gpu_takes():
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation is torch.ops.aten.native_group_norm.default:
                seen.append(args[0].is_contiguous())
            return operation(*args, **kwargs or {})

    seen, model = [], nn.Sequential(conv(3, 4), conv(4, 4), nn.GroupNorm(2, 4), conv(4, 3))
    with Watcher():
        cw.flip_curves(model, *stripes(1), "0", "gradient")
    assert len(seen) > 2 and all(seen)


class RunsOut(TorchDispatchMode):
    """No convolution gets more than ``most`` images, and the ``unlucky`` product fails once."""

    def __init__(self, most, unlucky=None):
        super().__init__()
        self.most, self.unlucky, self.products, self.failures = most, unlucky, 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        is_product = (
            operation in (torch.ops.aten.mul.Tensor, torch.ops.aten.div.Tensor)
            and args[0].ndim == 5
        )
        self.products += is_product
        is_large = "convolution" in str(operation) and len(args[0]) > self.most
        if is_large or (is_product and self.products == self.unlucky):
            self.failures += 1
            raise torch.OutOfMemoryError("no memory")
        return operation(*args, **kwargs or {})


WORK = {
    "context scores": lambda *given: cw.explain(*given).context,
    "heatmaps": lambda *given: cw.explain(*given, rule="epsilon").context,
    "flipping": lambda *given: cw.flip_curves(*given, steps=6).flipping,
    "masked images": lambda model, images, _: cw.cam.score_cam(model, images, label=1),
}


@pytest.mark.parametrize("work", WORK)
def test_batches_shrink_until_they_fit(work):
    given = Skips(), *stripes(2)
    with RunsOut(most=2) as memory:
        result = WORK[work](*given)
    assert memory.failures
    torch.testing.assert_close(result, WORK[work](*given), atol=1e-4, rtol=1e-3, equal_nan=True)


def test_running_out_at_any_point_of_a_pass_changes_no_score():
    given = Skips(), *stripes(1)
    with RunsOut(most=99) as counter:
        expected = cw.explain(*given)
    assert len(expected.objects) > 1 and counter.products > 10
    for unlucky in range(1, counter.products + 1):
        with RunsOut(99, unlucky):
            result = cw.explain(*given)
        torch.testing.assert_close(result.context, expected.context, equal_nan=True)


def test_what_does_not_fit_alone_is_an_error():
    with RunsOut(most=1), pytest.raises(torch.OutOfMemoryError):
        cw.explain(Skips(), *stripes(1))


def waits(model, images, targets, objects, **options):
    with Reads(model, images, targets) as reads:
        assert len(cw.explain(model, images, targets, **options).objects) == objects
    return reads.count


def test_a_masks_waits_do_not_depend_on_its_objects(monkeypatch):
    monkeypatch.setattr(graph, "values_at_once", lambda device: 1)
    model, images = Skips(classes=6), 3 * torch.randn(1, 3, 32, 32)
    model.head.bias = None
    masks = model(images).argmax(1)
    many = len(masks.unique())
    one = masks.where(masks == masks[0, 0, 0], 255)
    assert many > 2 and waits(model, images, masks, many) == waits(model, images, one, 1) > 0


def test_a_detectors_waits_do_not_depend_on_its_objects():
    [(image, target)] = worlds.boxed(worlds.scenes(1, dogs=1))
    one = {key: value[:1] for key, value in target.items()}
    assert waits(worlds.Detector(), [image], [target], 2) == waits(
        worlds.Detector(), [image], [one], 1
    )


def test_the_counter_tells_the_device_from_the_host():
    model, images = conv(3, 2), torch.rand(2, 3, 4, 4)
    with Reads(model, images) as reads:
        output = model(images)
        host = output.cpu()
        assert host.sum().item() == torch.ones(1, device=host.device).item() * host.sum().item()
        assert reads.count == 1
        assert output[output > -9].numel() == 64 and host.to(output.device).any()
    assert (reads.count, reads.calls) == (3, [2])


@contextmanager
def outputs_of(modules):
    memory = []

    def note(module, args, output):
        memory.append(weakref.ref(output.untyped_storage()))

    hooks = [module.register_forward_hook(note) for module in modules]
    yield memory
    for hook in hooks:
        hook.remove()


def test_a_record_frees_what_lies_between_a_convolution_and_its_activation():
    model = plain()
    frozen, one = read_inputs(model, *stripes(1, (96, 96)), None)
    with outputs_of([*model[0], *model[2]]) as memory:
        recording = record(frozen, one)
    assert [each() is not None for each in memory] == [False, False, True] * 2
    path = ancestry(recording.recorder.node_of(recording.output[0].scores))
    [_, norm, _] = [node for node in path if "batch_norm" in node.operation]
    torch.testing.assert_close(norm.tensor, model[2][:2](model[:2](one.stacked())))


def test_a_decoders_joined_and_enlarged_maps_are_not_kept():
    model, memory = Skips(), []
    model.up.register_forward_pre_hook(
        lambda module, args: memory.append(weakref.ref(args[0].untyped_storage()))
    )
    result = cw.explain(model, *stripes(1), "deep")
    assert result.heatmap(0).any() and [each() for each in memory] == [None]


def test_a_long_chain_of_joins_is_not_computed_again_from_its_start():
    def forward(maps, *layers):
        for layer in layers:
            maps = torch.cat([maps, layer(maps).relu()], 1)
        return maps[:, -3:]

    model = Lambda(forward, *(conv(3 + number, 1, 1) for number in range(200)))
    assert cw.explain(model, *stripes(1), "parts.198").relevance["parts.198"].any()


@pytest.mark.parametrize("rule", ["zplus", "epsilon", "gradient"])
def test_the_freed_values_are_not_needed(rule, monkeypatch):
    given = Skips(), *stripes(1)
    with monkeypatch.context() as patch:
        patch.setattr(Thrift, "read", lambda *_: None)
        expected = cw.explain(*given, rule=rule)
    monkeypatch.setattr(Node, "tensor", property(lambda node: node.held))
    torch.testing.assert_close(cw.explain(*given, rule=rule).relevance, expected.relevance)


@needs_gpu
def test_tf32_does_not_reach_a_signed_rule_on_a_gpu(tf32):
    model, (images, masks) = Skips(), stripes()
    expected = cw.explain(model, images, masks, rule="epsilon").relevance
    result = cw.explain(model.cuda(), images.cuda(), masks.cuda(), rule="epsilon").relevance
    for layer, own in expected.items():
        torch.testing.assert_close(result[layer].cpu(), own, rtol=0, atol=1e-4 * own.abs().max())


@needs_gpu
def test_batches_shrink_on_a_gpu_that_is_really_full():
    model, images = plain().cuda(), torch.rand(1, 3, 1024, 1024, device="cuda")

    def peak(batch_size):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        cam = cw.cam.score_cam(model, images, label=1, batch_size=batch_size)
        return cam.cpu(), torch.cuda.max_memory_reserved()

    (expected, least), (_, most) = peak(1), peak(8)
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((least + most) / 2 / total)
    try:
        torch.testing.assert_close(peak(8)[0], expected, atol=1e-3, rtol=0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
