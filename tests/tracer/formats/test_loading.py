"""What happens to a library between its file and its first answer must happen to the recovered network too."""

from dataclasses import replace

import pytest
from loader_samples import LIBRARY, compile_c
from vendor_samples import INPUTS, library, loaded_answers, plain, recovers

import btdsec
from btdsec.tracer.errors import InputError, LimitError, VerificationError
from btdsec.tracer.formats import elf, startup
from btdsec.tracer.limits import Limit
from btdsec.tracer.runners import choice
from btdsec.tracer.runners.base import SYSTEM

COPY = "EACH(i, 144) own[i] = w[i];"
OWN = "static float own[144]; MODEL { with(own, x, y); }"
CENTRED = "extern float mean[21]; MODEL { float t[21]; EACH(i, 21) t[i] = x[i] - mean[i]; with(w, t, y); }"
MEAN = "float mean[21]; __attribute__((constructor)) static void f(void) { for (int i = 0; i < 21; i++) mean[i] = 2; }"
SCALED = """int model(int n, const float *x, float gain, float *y) {
    if (n != 21) return -1;
    float t[21]; EACH(i, 21) t[i] = gain * x[i]; with(w, t, y); return 0; }"""


@pytest.mark.parametrize("isa", ["x86-64", "aarch64", "arm"])
def test_constructors_run_first(tmp_path, isa):
    report = recovers(library(tmp_path, f"{OWN} START {{ {COPY} }}", LIBRARY[isa]), plain())
    assert report["verification"]["independent_loader"] == (isa == "x86-64")


def test_constructors_run_in_the_loaders_order(tmp_path):
    code = f"""{OWN} void early(void) {{ {COPY} }}
    __attribute__((constructor(300))) static void late(void) {{ own[130] *= 3; }}
    __attribute__((constructor(200))) static void middle(void) {{ own[130] += 1; }}"""
    path = library(tmp_path, code, "gcc -shared -fPIC -Wl,-init,early")
    recovers(path, loaded_answers(path))


def test_weights_may_lie_on_the_heap(tmp_path):
    code = f"static float *own; START {{ own = malloc(576); {COPY} }} MODEL {{ with(own, x, y); }}"
    recovers(library(tmp_path, code), plain())


def test_a_mistake_in_loading_is_caught_by_the_systems_loader(tmp_path, monkeypatch):
    code = f"{OWN} START {{ {COPY} }} __attribute__((constructor)) static void last(void) {{ own[130] += 3; }}"
    path, construct = library(tmp_path, code), startup._construct
    assert recovers(path, loaded_answers(path))["verification"]["runner"] == SYSTEM

    def all_but_the_last(file, rehearsal):
        return construct(replace(file, constructors=file.constructors[:-1]), rehearsal)

    monkeypatch.setattr(startup, "_construct", all_but_the_last)
    with pytest.raises(VerificationError, match="differs from the binary"):
        btdsec.decompile(path)


@pytest.mark.parametrize("isa", ["x86-64", "aarch64"])
@pytest.mark.parametrize("linkage", ["static", ""], ids=["IRELATIVE", "IFUNC"])
def test_a_resolver_chooses_the_function(tmp_path, isa, linkage):
    code = f"""static void wrong(const float *x, float *y) {{ with(w, x, y); y[0] = 0; }}
    static void right(const float *x, float *y) {{ with(w, x, y); }}
    static volatile int fast = 1;
    static void *choose(void) {{ return fast ? right : wrong; }}
    {linkage} void inner(const float *, float *) __attribute__((ifunc("choose")));
    MODEL {{ inner(x, y); y[0] *= 2; y[1] *= 2; y[2] *= 2; }}"""
    recovers(library(tmp_path, code, LIBRARY[isa]), 2 * plain())


@pytest.mark.parametrize("packing", ["android", "relr", "android+relr", "relr -Wl,--use-android-relr-tags"])
def test_packed_relocations(tmp_path, packing):
    code = f"""const float *table[] = {{{"w + 3, " * 70} w, w + 126}};
    MODEL {{ float h[6]; first(table[70], x, h); second(table[71], h, y); }}"""
    compiler = f"clang --target=aarch64-linux-gnu -shared -fPIC -fuse-ld=lld -Wl,--pack-dyn-relocs={packing}"
    recovers(library(tmp_path, code, compiler), plain())


@pytest.mark.parametrize("isa", ["x86-64", "aarch64"])
def test_a_library_beside_the_file_is_loaded_and_its_absence_named(tmp_path, isa):
    sibling = compile_c(MEAN, tmp_path / "libmean.so", LIBRARY[isa])
    path = library(tmp_path, CENTRED, f"{LIBRARY[isa]} -L{tmp_path} -Wl,--no-as-needed -lmean")
    recovers(path, plain(INPUTS - 2))
    sibling.unlink()
    with pytest.raises(btdsec.BtdsecError, match=r"\bmean\b"):
        btdsec.decompile(path)


def test_an_executable_copies_a_variable(tmp_path):
    compile_c("float mean[21] = {[0 ... 20] = 2};", tmp_path / "libmean.so")
    compiler = f"gcc -no-pie -fno-pic -rdynamic -L{tmp_path} -Wl,--no-as-needed -lmean"
    recovers(library(tmp_path, CENTRED + "int main(void) {}", compiler, "program"), plain(INPUTS - 2))


def test_the_number_of_libraries_is_limited(tmp_path, monkeypatch):
    compile_c(MEAN, tmp_path / "libmean.so")
    path = library(tmp_path, CENTRED, f"gcc -shared -fPIC -L{tmp_path} -Wl,--no-as-needed -lmean")
    monkeypatch.setattr(elf.limits, "LIBRARIES", Limit("number of libraries", 0, "files"))
    with pytest.raises(LimitError, match="number of libraries"):
        btdsec.decompile(path)


def test_a_constructor_that_cannot_run_matters_only_if_its_work_is_read(tmp_path):
    start = "int licensed(void); static volatile int seen; START { seen = licensed(); %s }"
    report = recovers(library(tmp_path, "MODEL { with(w, x, y); }" + start % ""), plain())
    assert report["verification"]["runner"] == choice.NATIVE
    path = library(tmp_path, OWN.replace("144]", "144] = {1, [130] = 1}") + start % COPY, name="filled.so")
    with pytest.raises(btdsec.BtdsecError, match=r"constructor.*licensed"):
        btdsec.decompile(path)


@pytest.mark.parametrize("isa", ["x86-64", "aarch64"])
def test_set_up_is_asked_for_and_then_called(tmp_path, isa):
    path = library(tmp_path, f"{OWN} void prepare(void) {{ {COPY} }}", LIBRARY[isa])
    with pytest.raises(btdsec.BtdsecError, match=r"prepare.*target\.setup|target\.setup=prepare"):
        btdsec.decompile(path, entry="model")
    recovers(path, plain(), setup="prepare")


def test_a_setter_is_asked_about_and_may_be_waived(tmp_path):
    code = "static float gain = 2; void tune(void) { gain = 5; } MODEL { with(w, x, y); EACH(i, 3) y[i] *= gain; }"
    path = library(tmp_path, code)
    with pytest.raises(InputError, match=r"target\.setup=tune.*target\.setup=\[\]"):
        btdsec.decompile(path, entry="model")
    recovers(path, 2 * plain(), setup=[])
    recovers(path, 5 * plain(), setup=["tune"])


@pytest.mark.parametrize("isa", ["x86-64", "aarch64", "arm", "softfp"])
def test_arguments_are_asked_for_and_then_passed(tmp_path, isa):
    path = library(tmp_path, SCALED, LIBRARY[isa])
    with pytest.raises(btdsec.BtdsecError, match=r"target\.call"):
        btdsec.decompile(path)
    recovers(path, plain(INPUTS * 0.5), call=[21, "@input", 0.5, "@output"])


def test_a_stored_run_calls_the_binary_as_before(tmp_path):
    code = SCALED.replace("with(w", "with(own").replace("int model", "static float own[144]; int model")
    path = library(tmp_path, f"{code} void prepare(void) {{ {COPY} }}")
    keys = {"entry": "model", "setup": "prepare", "call": [21, "@input", 2.0, "@output"]}
    btdsec.decompile(path, **keys, output_dir=tmp_path / "run").close()
    with btdsec.load(tmp_path / "run") as stored:
        assert stored.binary(INPUTS) == pytest.approx(plain(INPUTS * 2), abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (["@output"], "needs an @input"),
        (["@input", "@ouput"], "has @ouput"),
        (["@input", "@output", 1 << 70], "does not fit"),
        (["@weights", "@input", "@output"], r"target\.weights"),
        (["@output", "@input"], "writes to its @input"),
    ],
)
def test_a_wrong_call_is_named(tmp_path, call, message):
    with pytest.raises(InputError, match=message):
        btdsec.decompile(library(tmp_path, "MODEL { with(w, x, y); }"), call=call)
