import os
import subprocess
import threading

import pytest

import tapewire as tw
from tapewire_service.cli import private_server
from tapewire_service.private_socket import PrivateSocket
from tests.support import accounts


def test_it_works_at_any_depth_and_forgets_a_dead_server(tmp_path):
    private = PrivateSocket(tmp_path / ("long" * 40))
    assert private.connect() is None
    with private.listen(), private.connect():
        private.announce("secret")
        assert private.record() == (os.getpid(), "secret")
    assert private.connect() is None
    with private.listen():
        assert private.record() is None


@pytest.mark.parametrize("fault", ["others may enter", "another user's"])
def test_a_folder_that_is_not_private_is_never_used(tmp_path, monkeypatch, fault):
    private = PrivateSocket(tmp_path)
    with private.listen():
        if fault == "others may enter":
            private.folder.chmod(0o711)
        else:
            monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        for use in (private.connect, private.record, private.listen):
            with pytest.raises(tw.Unavailable, match="must be yours and closed to other users"):
                use()


@accounts.as_root
def test_another_account_that_may_enter_the_data_directory_reaches_nothing_private(tmp_path):
    def reaches(path):
        options = {"cwd": tmp_path, "user": accounts.NOBODY, "group": accounts.NOBODY}
        return subprocess.run(["test", "-e", path], extra_groups=[], **options).returncode == 0

    tmp_path.chmod(0o755)
    with (private := PrivateSocket(tmp_path)).listen():
        private.announce("secret")
        found = [*map(reaches, ["private", "private/record", "private/tapewire.sock"])]
    assert found == [True, False, False]


def test_a_login_waits_for_a_starting_server_but_not_for_ever(tmp_path, monkeypatch):
    private, server = PrivateSocket(tmp_path), private_server.PrivateServer(tmp_path)
    with private.listen():
        threading.Timer(0.1, private.announce, ["secret"]).start()
        link, record = server.find()
        with link:
            assert record.token == "secret" and link.send(b"x") == 1
    with private.listen() as listener:
        threading.Timer(0.1, listener.close).start()
        with pytest.raises(tw.Unavailable, match="is not running"):
            server.find()
    monkeypatch.setattr(private_server, "_STARTING", 0.1)
    with private.listen():
        for use in (server.find, server.find_or_start, server.stop):
            with pytest.raises(tw.Unavailable, match=r"still starting.*server\.log"):
                use()
