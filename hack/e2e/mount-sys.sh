#!/bin/sh
# mount-sys.sh HIERARCHIES COMMAND...: the first step in a sandbox.
# It covers /sys with a read-only one, in which each cgroup hierarchy starts at the sandbox's own cgroup.
set -eu
hierarchies=$1
shift

mount -t tmpfs tmpfs /sys  # The kernel refuses to mount a sysfs directly on top of itself.
mount -t sysfs sysfs /sys
mount -o remount,bind,ro /sys
mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
for controllers in $hierarchies; do
    folder=/sys/fs/cgroup/${controllers#name=}
    mkdir "$folder"
    mount -t cgroup -o "$controllers" cgroup "$folder"
done
exec "$@"
