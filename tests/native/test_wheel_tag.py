"""The tag of a wheel that is built for the machine that builds it."""

import pytest
from packaging import tags

import hatch_build


@pytest.mark.parametrize("name", ["macosx-14.4-arm64", "macosx-11.0-arm64", "macosx-10.13-x86_64"])
def test_a_mac_accepts_the_wheel_that_it_built(name, monkeypatch):
    monkeypatch.setattr(hatch_build.sysconfig, "get_platform", lambda: name)
    accepted = tags.mac_platforms((14, 4), name.rpartition("-")[2])
    assert hatch_build.own_tag() in accepted
