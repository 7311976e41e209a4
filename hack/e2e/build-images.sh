#!/bin/sh
# Runs in a node's root, with the checkout in /src, the base image's files in /base, and wheels in /wheels.
set -eux
export BUILDAH_ISOLATION=chroot
mkdir /var/images

# from_scratch NAME FOLDER ENTRYPOINT
from_scratch() {
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$2" /
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin --entrypoint "$3" "$container"
    buildah commit --quiet --rm "$container" "$1"
}

mkdir -p /busybox/bin
cp /usr/bin/busybox /busybox/bin/
chroot /busybox /bin/busybox --install -s /bin
from_scratch localhost/busybox /busybox '[]'
from_scratch localhost/pause /busybox '["sh", "-c", "trap exit TERM; sleep infinity & wait"]'
from_scratch localhost/base /base '[]'

printf '[global]\nno-index = true\nfind-links = /wheels\n' > /tmp/pip.conf
# buildah would raise these two limits, which root may not do everywhere.
buildah build --pull=never --build-arg BASE=localhost/base \
    --ulimit "nofile=$(ulimit -Hn)" --ulimit "nproc=$(ulimit -Hp | sed s/unlimited/-1/)" \
    --volume /wheels:/wheels:ro --volume /tmp/pip.conf:/etc/pip.conf:ro \
    --file /src/deploy/Containerfile --tag localhost/csi-provisioner:e2e /src

# The examples' busybox keeps its short name, so that the kubelet finds it and pulls nothing.
buildah push --quiet localhost/busybox docker-archive:/var/images/busybox.tar:busybox:1.37
buildah push --quiet localhost/pause docker-archive:/var/images/pause.tar:localhost/pause:e2e
buildah push --quiet localhost/csi-provisioner:e2e docker-archive:/var/images/csi-provisioner.tar:localhost/csi-provisioner:e2e

containerd --config /e2e/containerd.toml &
for archive in /var/images/*.tar; do
    ctr --connect-timeout 60s --namespace k8s.io images import "$archive"
done
kill $!
wait
