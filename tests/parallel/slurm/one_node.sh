#!/bin/sh
# Run a command on a real one-node Slurm:  tests/parallel/slurm/one_node.sh COMMAND...
# Needs root, and Debian's slurm-wlm, munge and iproute2.
#
# Everything runs in namespaces of its own. The network has only a loopback interface, and the kernel ends every
# daemon and job when this script ends, however it ends. The machine's own Slurm and munge are not touched.
set -eu
PATH="$PATH:/usr/sbin:/sbin"

if [ $$ != 1 ]; then
    for program in slurmctld slurmd sbatch munged mungekey ip unshare setpriv; do
        command -v $program >/dev/null ||
            { echo "$program is missing. Run: apt-get install slurm-wlm munge iproute2" >&2; exit 1; }
    done
    [ "$(id -u)" = 0 ] || { echo "slurmd has to run as root. Use sudo." >&2; exit 1; }
    exec setpriv --pdeathsig KILL unshare --net --pid --mount-proc --kill-child "$0" "$@"
fi

trap 'exit 130' INT TERM
# Configuration, keys and state are in memory, and go with the namespace.
mount -t tmpfs -o mode=755 tmpfs /run
state=/run/slurm-test
mkdir -p $state/state $state/spool /run/munge
ip link set lo up
# Slurm's address lookup finds nothing on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo

export SLURM_CONF=$state/slurm.conf
cat >$SLURM_CONF <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
StateSaveLocation=$state/state
SlurmdSpoolDir=$state/spool
SlurmctldPidFile=$state/slurmctld.pid
SlurmdPidFile=$state/slurmd.pid
SlurmctldLogFile=$state/slurmctld.log
SlurmdLogFile=$state/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2 RealMemory=4000
PartitionName=test Nodes=node Default=YES MaxTime=INFINITE State=UP
CONF

mungekey --create --keyfile=$state/munge.key
munged --key-file=$state/munge.key --log-file=$state/munged.log --seed-file=$state/munged.seed
slurmctld
slurmd -N node
tries=0
until [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ]; do
    tries=$((tries + 1))
    [ $tries -lt 30 ] || { echo "Slurm did not start." >&2; tail $state/*.log >&2; exit 1; }
    sleep 1
done

TMASK_TEST_SLURM=1 "$@" &
wait $!
