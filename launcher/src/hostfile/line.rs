//! Parses one line of a hostfile, as Open MPI, MPICH, Slurm, PBS or Grid Engine writes it.

use anyhow::{Context, Result, bail, ensure};
use tpgate_base::ids::MAX_RANKS;

use super::hostlist;

/// What a line says about its hosts, apart from their names.
#[derive(Clone, Default)]
struct Settings<'a> {
    slots: Option<usize>,
    max_slots: Option<usize>,
    user: Option<&'a str>,
    ignored: Vec<String>,
}

pub fn count(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count));
    count.with_context(|| format!("`slots` must be a number from 1 to {MAX_RANKS}"))
}

impl<'a> Settings<'a> {
    fn read(&mut self, word: &'a str) -> Result<()> {
        let (key, value) = word.split_once('=').unwrap_or(("slots", word));
        match key.to_lowercase().replace('-', "_").as_str() {
            "slots" | "cpu" | "count" | "np" if self.slots.is_none() => {
                let advice = || format!("cannot use {word:?}; write `name slots=N` or `name:N`");
                self.slots = Some(count(value).with_context(advice)?);
            }
            "max_slots" | "max_cpu" | "max_count" | "slots_max" | "cpu_max" | "count_max" => {
                // Open MPI takes 0 as no limit.
                self.max_slots = (value != "0").then(|| count(value)).transpose()?;
            }
            "user" | "username" | "user_name" => self.user = Some(value),
            "ifhn" | "binding" | "port" => self.ignored.push(word.to_owned()),
            _ => bail!("cannot use {word:?}; write `name slots=N` or `name:N`"),
        }
        Ok(())
    }
}

/// Returns each host's name, and its number of slots if the line gives one. It adds to `ignored` the
/// settings that are for one launcher alone, and that tpgate-launch does not pass on.
pub fn parse(line: &str, ignored: &mut Vec<String>) -> Result<Vec<(String, Option<usize>)>> {
    let closed_up = |text: &str, at: &str| Vec::from_iter(text.split(at).map(str::trim)).join(at);
    let spaced = closed_up(&closed_up(line, "="), ",");
    let (mut words, mut shared) = (spaced.split_whitespace(), Settings::default());
    let list = words.next().unwrap_or_default();
    for word in words {
        // Grid Engine gives the queue after the slots, and then the processors.
        if shared.slots.is_some() && word.contains('@') && !word.contains('=') {
            break;
        }
        shared.read(word)?;
    }
    let mut hosts = Vec::new();
    for item in hostlist::items(list).filter(|item| !item.is_empty()) {
        // MPICH writes `name:4`, and Slurm `name*4`.
        let (mut parts, mut own) = (item.split([':', '*']), shared.clone());
        let names = hostlist::expand(parts.next().unwrap_or_default())?;
        parts.try_for_each(|part| own.read(part))?;
        for name in names {
            let name = own.user.map_or_else(|| name.clone(), |user| format!("{user}@{name}"));
            let allowed = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
            ensure!(
                name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed),
                "{name:?} is not a host name"
            );
            hosts.push((name, own.slots.or(own.max_slots)));
        }
        ensure!(hosts.len() <= MAX_RANKS, "more names than the limit of {MAX_RANKS} ranks");
        ignored.extend(own.ignored);
    }
    Ok(hosts)
}
