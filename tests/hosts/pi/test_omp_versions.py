"""Oh My Pi 18.3 does not install from the registry, so the real 18.2 is made to look like it."""

import pytest

from support.pi_family import add_extension, install, is_pruned, worked

pytestmark = pytest.mark.host

_WITHOUT_SETTINGS_GET = """
import betterCompact from "%s/index.mjs";
export default (api) => {
  globalThis.realSettings = api.pi.settings;
  const pi = { ...api.pi, settings: { isScope: true } };
  const own = (key) => (typeof api[key] === "function" ? api[key].bind(api) : api[key]);
  return betterCompact(new Proxy({}, { get: (_, key) => (key === "pi" ? pi : own(key)) }));
};
"""
_REGISTRY = "export const lookup = (id) => ({ get: (scope) => scope.isScope && realSettings.get(id) });"


def without_settings_get(omp):
    shim = (install(omp).config_dir / "extensions/better-compact-omp").rename(omp.sandbox.root / "shim")
    add_extension(omp, "newer", _WITHOUT_SETTINGS_GET % shim)
    # Python would bring the copy back to where it was installed.
    pin = shim / "installed.mjs"
    pin.write_text(pin.read_text().replace("better-compact-omp", "elsewhere"))
    return shim


def test_settings_are_read_from_the_registry(omp, server):
    shim = without_settings_get(omp.configure(settings={"compaction": {"thresholdTokens": 40_000}}))
    (shim / "registry.mjs").write_text(_REGISTRY)
    reader = shim / "settings.mjs"
    reader.write_text(reader.read_text().replace("@oh-my-pi/pi-coding-agent/config/registry", "./registry.mjs"))
    omp.sandbox.write(omp.config_dir / "better-compact.json", {"preset": "light"})

    worked(omp, 50_000)

    assert is_pruned(server.agent_requests[-1]) and not server.summary_requests


def test_with_no_way_to_its_settings_it_stands_down_and_says_so_once(omp, server):
    without_settings_get(omp)

    run = omp.prompt("One", "-p", "Two")

    assert len(server.agent_requests) == 2 and "better_compact_recall" not in server.agent_requests[0].raw.decode()
    assert run.stderr.count("Better Compact:") == run.stderr.count("runs as it would alone") == 1
