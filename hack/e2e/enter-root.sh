#!/bin/sh
# enter-root.sh ROOT FOLDER SCRIPT [OUTSIDE INSIDE]...: in a sandbox, runs SCRIPT on an overlay of ROOT.
# Each pair is a folder to bind into it. Only FOLDER/var and those folders outlive the sandbox.
set -eu
root=$1 folder=$2 script=$3
shift 3

mkdir -p "$folder/scratch" "$folder/var/tmp"
mount -t tmpfs tmpfs "$folder/scratch"
cd "$folder/scratch"
mkdir lower upper work new
mount --bind "$root" lower
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay new
cd new

# containerd's snapshots are overlays, which cannot lie on another one.
mount --bind "$folder/var" var
ln -sfn /run var/run
mount -t tmpfs tmpfs run
while [ $# -gt 0 ]; do
    mkdir -p ".$2"
    mount --bind "$1" ".$2"
    shift 2
done

# A /dev without the machine's disks or its kernel log, which is all that a privileged pod then gets.
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty; do
    cp -a "/dev/$device" dev/
done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s null dev/kmsg

# Of the kernel's settings, only those of our own network namespace can be written.
mount --rbind /sys sys
mount -t proc proc proc
mount --bind proc/sys/net proc/sys/net
mount --rbind proc/sys proc/sys
mount -o remount,bind,ro proc/sys
# The kubelet insists on these values. It reads them from plain files, and the machine keeps its own.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p ..)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "proc/sys/${setting%=*}"
done

tr -d - < /proc/sys/kernel/random/uuid > etc/machine-id
rm -f etc/resolv.conf
touch etc/resolv.conf

mkdir old-root
pivot_root . old-root
export PATH=/usr/sbin:/usr/bin
hash -r
umount --lazy /old-root
mount --make-rshared /
exec env -i PATH=$PATH HOME=/root sh "$script"
