//! A fleet's hosts, and how many slots each has.

use anyhow::{Context, Result, bail};
use tpgate_base::{launch, text::printable, vote::Vote};
use tpgate_manifest::options::{BackendChoice, Options};

use super::cause::Slot;
use crate::{command::LaunchArgs, slurm};

pub struct Host {
    /// It may begin with a user and `@`.
    pub name: String,
    pub slots: usize,
    /// Whether `slots` is only a guess, until its start job has counted its GPUs.
    pub takes_all_gpus: bool,
    /// The UUIDs of the GPUs that its ranks see, in their order. They are known after its start job.
    pub gpus: Vec<String>,
}

/// The hosts of `--hostfile` or `--hosts`, or else of the Slurm allocation.
pub fn read(start: &LaunchArgs, options: &Options) -> Result<Vec<Host>> {
    let (mut hosts, on_gpus) = (start.hosts()?, options.backend == BackendChoice::Cuda);
    if hosts.slots().is_none() {
        let counts = ["SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_TASKS_PER_NODE"];
        // A dry run starts nothing that could count the GPUs, so it goes by what Slurm says.
        let is_told = !on_gpus || start.dry_run && slurm::gpus_on_each().is_none();
        hosts = slurm::nodes(if is_told { &counts } else { &[] })
            .context("name the hosts with --hostfile, or run this inside a Slurm allocation")?
            .context("the Slurm allocation")?;
    }
    let host = |(name, slots): &(String, Option<usize>)| Host {
        name: name.clone(),
        slots: slots.or(slurm::gpus_on_each().filter(|_| on_gpus)).unwrap_or(1).max(1),
        takes_all_gpus: on_gpus && slots.is_none(),
        gpus: Vec::new(),
    };
    Ok(hosts.list().iter().map(host).collect())
}

pub fn slots(hosts: &[Host], host: usize) -> impl Iterator<Item = Slot> {
    (0..hosts[host].slots).map(move |index| Slot { host, index })
}

impl Host {
    /// Its name as the hostfile spells it, without the user that logs in to it.
    pub fn bare_name(&self) -> &str {
        self.name.rsplit('@').next().unwrap_or(&self.name)
    }

    /// Takes in the GPUs that its start job saw.
    pub fn count(&mut self, gpus: Vec<String>, share_gpu: bool) -> Result<()> {
        if self.takes_all_gpus {
            self.slots = gpus.len();
        } else if self.slots > gpus.len() && !share_gpu {
            bail!(
                "{} is given {} slots, but {}; give it fewer, or its name alone",
                printable(self.bare_name()),
                self.slots,
                launch::no_such_gpu(gpus.len(), self.slots - 1)
            );
        }
        self.gpus = gpus;
        Ok(())
    }

    /// How many devices it is known to have, whether the fleet tests them or not.
    pub fn devices(&self) -> usize {
        let allocated = slurm::gpus_of(self.bare_name()).filter(|_| !self.gpus.is_empty());
        self.slots.max(self.gpus.len()).max(allocated.unwrap_or(0))
    }

    /// Says what a pass of all its slots leaves out, if it leaves out anything.
    pub fn untested(&self) -> Option<String> {
        let (slots, devices) = (self.slots, self.devices());
        (devices > slots).then(|| format!("only the first {slots} of its {devices} GPUs ran"))
    }

    /// Its line in a hostfile.
    pub fn line(&self) -> String {
        let user = self.name.rsplit_once('@').map(|(user, _)| format!(" user={user}"));
        let comment = self.untested().map(|it| format!("  # {it}"));
        let (user, comment) = (user.unwrap_or_default(), comment.unwrap_or_default());
        format!("{} slots={}{user}{comment}\n", self.bare_name(), self.slots)
    }
}

/// Names the hosts that show fewer GPUs than most do, since a GPU that has failed may just vanish.
pub fn with_fewer_gpus(hosts: &[Host]) -> Vec<String> {
    let counted = || hosts.iter().filter(|host| !host.gpus.is_empty());
    let vote = Vote::weighted(counted().map(|host| (host.gpus.len(), 1)));
    let usual = vote.winner().copied().unwrap_or(0);
    let note = |host: &Host| {
        let (name, gpus) = (host.bare_name(), host.gpus.len());
        format!("{name} shows {gpus} GPUs, where most hosts show {usual}; has it lost any?")
    };
    counted().filter(|host| host.gpus.len() < usual).map(note).collect()
}
