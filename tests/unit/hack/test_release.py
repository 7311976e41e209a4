import subprocess

import pytest
import yaml

from hack.release import export_commit, manifests
from provisioner.errors import UsageError

IMAGE, EBS_IMAGE = "registry.example.com:5000/storage/sidecar:7", "example.com/with-boto3@sha256:" + "0a" * 32


def images_in(value):
    if isinstance(value, dict):
        return {value["image"]} if "image" in value else images_in(list(value.values()))
    return set().union(*map(images_in, value)) if isinstance(value, list) else set()


def test_the_manifests_name_the_given_images_and_no_other_of_ours():
    images = {name: images_in(list(yaml.safe_load_all(text))) for name, text in manifests(IMAGE, EBS_IMAGE).items()}
    assert images["swap-patch.yaml"] == images["overlays-mock.yaml"] == {IMAGE}
    assert images["overlays-ebs.yaml"] == {IMAGE, EBS_IMAGE}
    assert images["webhook.yaml"] == {EBS_IMAGE}
    del images["examples.yaml"]
    assert set().union(*images.values()) == {IMAGE, EBS_IMAGE}


@pytest.mark.parametrize("wrong", ["", "example.com/no-tag", "two words:1", f"{EBS_IMAGE}-ebs"])
def test_what_is_no_image_is_refused(wrong):
    with pytest.raises(UsageError, match=r"EBS_IMAGE is .* no image"):
        manifests(IMAGE, wrong)


def test_only_a_commit_is_released_and_without_ignored_files(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    checkout, exported = tmp_path / "checkout", tmp_path / "exported"
    checkout.mkdir()
    (checkout / ".gitignore").write_text("ignored\n")
    (checkout / "ignored").touch()
    with pytest.raises(UsageError, match="no git checkout"):
        export_commit(checkout, exported)

    subprocess.run(["git", "init", "--quiet"], cwd=checkout, check=True)
    with pytest.raises(UsageError, match=r"(?s)Commit or remove .*\.gitignore"):
        export_commit(checkout, exported)

    subprocess.run(["git", "add", "."], cwd=checkout, check=True)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *author, "commit", "--quiet", "--message=All"], cwd=checkout, check=True)
    export_commit(checkout, exported)
    assert [file.name for file in exported.iterdir()] == [".gitignore"]
