//! Reads hostfiles in Open MPI's syntax (`node slots=4`) or MPICH's (`node:4`). Either works with
//! any launcher.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tpgate_base::ids::MAX_RANKS;

/// Each host's name and number of slots, in order. It is empty if there is no hostfile.
#[derive(Debug, Default, PartialEq)]
pub struct Hosts(Vec<(String, usize)>);

fn parse_line(line: &str) -> Result<(String, usize)> {
    let spaced = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = spaced.split_whitespace();
    let first = words.next().unwrap_or_default();
    let (name, mut slots) =
        first.split_once(':').map_or((first, None), |(name, slots)| (name, Some(slots)));
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
    ensure!(
        name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.chars().all(allowed),
        "{name:?} is not a host name"
    );
    for word in words {
        match word.split_once('=').map(|(key, value)| (key.to_lowercase().replace('-', "_"), value))
        {
            Some((key, value)) if key == "slots" && slots.is_none() => slots = Some(value),
            Some((key, _)) if key == "max_slots" => {}
            _ => bail!("cannot use {word:?}; write `name slots=N` or `name:N`"),
        }
    }
    let slots = slots
        .map_or(Some(1), |text| text.parse().ok().filter(|count| (1..=MAX_RANKS).contains(count)));
    Ok((
        name.to_owned(),
        slots.with_context(|| format!("`slots` must be a number from 1 to {MAX_RANKS}"))?,
    ))
}

impl Hosts {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&tpgate_base::files::read_text(path)?)
            .with_context(|| path.display().to_string())
    }

    pub fn parse(text: &str) -> Result<Self> {
        let mut hosts: Vec<(String, usize)> = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().unwrap_or_default();
            if line.trim().is_empty() {
                continue;
            }
            let column = line.len() - line.trim_start().len() + 1;
            let (name, slots) =
                parse_line(line).with_context(|| format!("line {number} column {column}"))?;
            match hosts.iter_mut().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
                Some((_, earlier)) => *earlier += slots,
                None => hosts.push((name, slots)),
            }
            ensure!(hosts.len() <= MAX_RANKS / 8, "more hosts than the limit of {}", MAX_RANKS / 8);
        }
        ensure!(!hosts.is_empty(), "it names no host; add a line such as `node01 slots=4`");
        Ok(Self(hosts))
    }

    pub fn slots(&self) -> Option<usize> {
        (!self.0.is_empty())
            .then(|| self.0.iter().map(|(_, slots)| slots).sum::<usize>().min(MAX_RANKS))
    }

    /// Returns each rank's host, after rotating the list by `rotation` hosts. Hosts are filled in
    /// order. If there are more ranks than slots, they are spread in proportion to the slots.
    pub fn assign(&self, world: usize, rotation: usize) -> Vec<String> {
        let hosts = self.0.iter().cycle().skip(rotation).take(self.0.len());
        let slots: Vec<&String> = hosts
            .flat_map(|(name, slots)| std::iter::repeat_n(name, *slots))
            .take(MAX_RANKS)
            .collect();
        (0..world)
            .filter_map(|rank| slots.get(rank * slots.len().min(world) / world))
            .map(|name| (*name).clone())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn hosts_fill_in_order_and_rotate_for_a_rerun() {
        let hosts = Hosts::parse("a slots=2 # first\n\nb:1\nb\n").unwrap();
        assert_eq!(hosts.assign(3, 0), ["a", "a", "b"]);
        assert_eq!(hosts.assign(3, 1), ["b", "b", "a"]);
        assert_eq!(hosts.assign(6, 0), ["a", "a", "a", "b", "b", "b"]);
        assert!(
            format!("{:#}", Hosts::parse("a\n -oX=y").unwrap_err()).starts_with("line 2 column 2")
        );
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn both_spellings_mean_the_same(name in "[a-z][a-z0-9.-]{0,9}", slots in 1..99usize, gap in "[ \t]{1,3}") {
            let wanted = Hosts(vec![(name.clone(), slots)]);
            prop_assert_eq!(&Hosts::parse(&format!("{gap}{name}{gap}Slots{gap}={gap}{slots}#x")).unwrap(), &wanted);
            prop_assert_eq!(&Hosts::parse(&format!("{name}:{slots}{gap}")).unwrap(), &wanted);
        }

        #[test]
        fn no_host_name_can_be_mistaken_for_a_flag_or_a_list(line in "[-a,;:= #$1s]{0,12}") {
            let names = Hosts::parse(&line).map(|hosts| hosts.assign(1, 0)).unwrap_or_default();
            prop_assert!(names.iter().all(|name| !name.starts_with('-') && !name.contains([',', ';', '$', ':'])));
        }
    }
}
