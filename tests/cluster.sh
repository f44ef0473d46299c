#!/usr/bin/env bash
# A private one-node Slurm cluster with two stand-in GPUs, on loopback. For Debian 12, as root.
#
#   tests/cluster.sh start DIR
#   CKPTEVAL_TEST_CLUSTER=DIR make test
#   tests/cluster.sh stop DIR
#
# Jobs in the partition `low` are requeued when one in `urgent` needs their place; `main` is the
# default. Slurm's commands go to DIR/bin and not on PATH: with `sinfo` in reach, every start of
# Snakemake would ask for a cluster, and a command with no configuration would ask DNS for one.
set -euo pipefail

[[ $# == 2 && $1 =~ ^(start|stop)$ && $2 =~ ^/[A-Za-z0-9_./-]{1,70}$ ]] || {
    echo "usage: $0 start|stop /short/absolute/folder" >&2
    exit 2
}
dir=$2
daemons=(munged slurmctld slurmd)

fail() {
    echo "$0: $1; logs are in $dir/log" >&2
    exit 1
}

within() { # SECONDS COMMAND...
    local end=$((SECONDS + $1))
    until "${@:2}" &>/dev/null; do
        ((SECONDS < end)) || return 1
        sleep 0.2
    done
}

# A pid counts only while it still belongs to a program under this folder.
pid_of() {
    local pid
    pid=$(cat "$dir/run/$1.started" 2>/dev/null) &&
        [[ $(readlink "/proc/$pid/exe") == "$dir"/* ]] && echo "$pid"
}
ended() { ! pid_of "$1"; }
no_jobs() { [[ -z $("$dir/bin/squeue" --noheader) ]]; }
node_idle() { [[ $("$dir/bin/sinfo" --noheader --partition main --format %T) == idle ]]; }

unpack() {
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
        slurm-wlm-basic-plugins libmunge2 libhwloc15 liblz4-1 libnuma1 libreadline8 libwrap0 >/dev/null
    cd "$dir/root"
    apt-get download -qq -o APT::Sandbox::User=root munge slurm-client slurmctld slurmd
    for file in *.deb; do dpkg-deb --extract "$file" . && rm "$file"; done
    # The daemons go by their own names, without Debian's suffix.
    for file in usr/sbin/*-wlm; do mv "$file" "${file%-wlm}"; done
    # These wrappers set SLURM_CONF, without which a command would ask DNS for a cluster.
    for file in "$PWD"/usr/bin/s*; do
        printf '#!/bin/sh\nSLURM_CONF=%s exec %s "$@"\n' "$dir/slurm.conf" "$file" >"$dir/bin/${file##*/}"
    done
    chmod +x "$dir"/bin/*
}

configure() {
    local host address port gpu
    host=$(hostname -s)
    # Slurm binds either to every address or to that of the host's name.
    address=$(getent -s files ahostsv4 "$(hostname)" | awk 'NR == 1 {print $1}') || true
    [[ $address == 127.* ]] || fail "/etc/hosts must give $(hostname) a loopback address"
    read -ra port < <(python3 -c '
import socket
print(*(s.getsockname()[1] for s in [socket.create_server(("127.0.0.1", 0)) for _ in "ab"]))')
    cat >"$dir/slurm.conf" <<END
ClusterName=ckpteval
SlurmctldHost=$host($address)
SlurmctldPort=${port[0]}
SlurmdPort=${port[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# A requeued job waits for its credential to expire.
AuthInfo=socket=$dir/run/munge.socket,cred_expire=10
SlurmUser=root
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/slurmd.pid
SlurmdSpoolDir=$dir/spool
StateSaveLocation=$dir/state
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
KillWait=5
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=500
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=$host NodeAddr=$address CPUs=16 RealMemory=128000 Gres=gpu:fake:2
PartitionName=main Nodes=ALL Default=YES PreemptMode=OFF
PartitionName=low Nodes=ALL PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
END
    echo AutoDetect=off >"$dir/gres.conf"
    for gpu in 0 1; do
        ln -sf /dev/null "$dir/gpu$gpu"
        echo "Name=gpu Type=fake File=$dir/gpu$gpu" >>"$dir/gres.conf"
    done
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
}

daemon() { # NAME OPTION...
    env -i -C "$dir/log" PATH=/usr/bin:/bin SLURM_CONF="$dir/slurm.conf" \
        setsid "$dir/root/usr/sbin/$1" "${@:2}" </dev/null &>>"$dir/log/$1.log" &
    echo $! >"$dir/run/$1.started"
}

start() {
    stop
    rm -rf "$dir/state"
    mkdir -p "$dir"/{bin,log,root,run,spool,state}
    [[ -x $dir/bin/sbatch ]] || (unpack)
    configure
    daemon munged --foreground --force --origin=127.0.0.1 --key-file="$dir/munge.key" \
        --socket="$dir/run/munge.socket" --pid-file="$dir/run/munged.pid" --seed-file="$dir/run/seed"
    within 10 test -S "$dir/run/munge.socket" || fail "munged did not start"
    daemon slurmctld -D -i
    daemon slurmd -D -d "$dir/root/usr/sbin/slurmstepd"
    within 60 node_idle || fail "the node did not come up"
}

stop() {
    local index pid
    if pid_of slurmctld >/dev/null; then
        timeout 20 "$dir/bin/scancel" --user=root || true
        within 20 no_jobs || true
    fi
    for index in 2 1 0; do
        if pid=$(pid_of "${daemons[index]}"); then
            kill "$pid"
            within 15 ended "${daemons[index]}" || kill -KILL "$pid"
        fi
    done
    rm -f "$dir"/run/*
}

"$1"
