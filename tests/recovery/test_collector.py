"""The collector seldom runs, so the large arrays of a query must go without it."""

import gc
import weakref

import pytest
from fixed_point import source
from loader_samples import compile_c

import btdsec
from btdsec.recovery import workers
from btdsec.tracer.summary.formulas.dag import Builder


@pytest.fixture
def dags(monkeypatch):
    """A weak reference to each DAG that is built while the collector is off."""
    built, finish = [], Builder.finish

    def noted(*arguments):
        built.append(weakref.ref(dag := finish(*arguments)))
        return dag

    monkeypatch.setattr(Builder, "finish", noted)
    monkeypatch.setattr(workers, "worker_count", lambda: 0)
    gc.disable()
    yield built
    gc.enable()


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_no_dag_outlives_its_query(kind, lenet, dags, tmp_path):
    path = lenet[1] if kind == "float" else compile_c(source("residual", "single"), tmp_path / "model.so")
    btdsec.decompile(path).close()
    assert dags
    assert not any(dag() for dag in dags)
