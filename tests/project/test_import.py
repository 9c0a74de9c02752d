"""The hook that tells PyTorch's tools of the operators, and the tag of the compile caches."""

import pytest

from tests.helpers.support import run_python


def test_a_finder_without_find_spec_is_passed_over():
    process = run_python("""
        import sys, torch, torch_ext

        class Finder:
            def find_module(self, name, path=None):
                return None

        sys.meta_path.insert(1, Finder())
        from torch.utils.flop_counter import flop_registry
        assert torch.ops.torch_ext._gemm in flop_registry
    """)
    assert process.returncode == 0, process.stderr


def test_a_loader_that_cannot_be_watched_gives_a_warning():
    process = run_python("""
        import sys, torch_ext
        from importlib.machinery import ModuleSpec

        class Importer:
            __slots__ = ()

            def find_spec(self, name, path, target=None):
                return ModuleSpec(name, self) if name == "torch.utils.flop_counter" else None

            def create_module(self, spec):
                return None

            def exec_module(self, module):
                module.loaded = True

        sys.meta_path.insert(1, Importer())
        from torch.utils.flop_counter import loaded
    """)
    assert process.returncode == 0, process.stderr
    assert "RuntimeWarning: torch_ext could not" in process.stderr


@pytest.mark.parametrize(
    "imports", ["torch_ext, torch.utils.flop_counter", "torch.utils.flop_counter, torch_ext"]
)
def test_an_integration_that_fails_gives_a_warning(imports):
    process = run_python(f"""
        import sys, torch
        for name in ("flops", "functorch"):
            sys.modules["torch_ext._integrations." + name] = None
        import {imports}
        assert torch.utils.flop_counter.FlopCounterMode
        assert torch_ext.gemm(torch.ones(1, 2), torch.ones(2, 1)) == 2
    """)
    assert process.returncode == 0, process.stderr
    for tool in ("torch.utils.flop_counter", "torch.func"):
        warning = f"RuntimeWarning: torch_ext could not make its operators known to {tool}:"
        assert process.stderr.count(warning) == 1


def test_the_cache_tag_extends_the_users_in_every_thread(monkeypatch):
    # PyTorch reads this value as a bool.
    monkeypatch.setenv("TORCH_COMPILE_CACHE_KEY_TAG", "1")
    process = run_python("""
        import threading, torch, torch_ext
        config = torch.compiler.config
        print(torch_ext._library.BUILD["sources"], config.cache_key_tag)
        thread = threading.Thread(target=lambda: print(config.cache_key_tag))
        thread.start()
        thread.join()
        # Forgets the assignment, as for a new thread where PyTorch keeps one for each.
        del config.cache_key_tag
        config._config["cache_key_tag"].hide = False
        print(config.cache_key_tag)
    """)
    assert process.returncode == 0, process.stderr
    sources, *tags = process.stdout.split()
    assert tags == [f"True+torch_ext-{sources}"] * 3
