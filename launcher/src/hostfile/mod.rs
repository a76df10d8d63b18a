//! Reads hostfiles, and assigns ranks to their hosts. Every syntax works with any launcher.

mod hostlist;
mod line;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use hostlist::MAX_HOSTS;
use tpgate_base::{ids::MAX_RANKS, text};

/// Each host's name and number of slots, in order. It is empty if there is no hostfile. A name that
/// stands alone has no number, and counts as one slot.
#[derive(Debug, Default, PartialEq)]
pub struct Hosts(Vec<(String, Option<usize>)>);

impl Hosts {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(&tpgate_base::files::read_text(path)?)
            .with_context(|| path.display().to_string())
    }

    /// Parses a hostfile's lines that are joined by commas.
    pub fn parse_list(list: &str) -> Result<Self> {
        Self::parse(&Vec::from_iter(hostlist::items(list)).join("\n"))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let (mut hosts, mut ignored) = (Vec::<(String, Option<usize>)>::new(), Vec::new());
        for (number, line) in (1..).zip(text.lines()) {
            let line = line.split('#').next().and_then(|line| line.split("//").next());
            let Some(line) = line.filter(|line| !line.trim().is_empty()) else { continue };
            let column = line.len() - line.trim_start().len() + 1;
            let place = || format!("line {number} column {column}");
            for (name, slots) in line::parse(line, &mut ignored).with_context(place)? {
                match hosts.iter_mut().find(|(known, _)| known.eq_ignore_ascii_case(&name)) {
                    Some((_, earlier)) => {
                        *earlier = Some(earlier.unwrap_or(1) + slots.unwrap_or(1))
                    }
                    None => hosts.push((name, slots)),
                }
                ensure!(hosts.len() <= MAX_HOSTS, "more hosts than the limit of {MAX_HOSTS}");
            }
        }
        if !ignored.is_empty() {
            text::print_error(&format!(
                "note: ignored in the hostfile: {}; --launcher-arg passes such settings on",
                text::printable(&text::shorten(&ignored.join(", "), 200))
            ));
        }
        ensure!(!hosts.is_empty(), "it names no host; add a line such as `node01 slots=4`");
        Ok(Self(hosts))
    }

    /// The nodes of a Slurm allocation. `counts` is written as in `SLURM_TASKS_PER_NODE`, such as
    /// `8(x3),4`, and its last number goes for any further nodes.
    pub fn of_allocation(nodes: &str, counts: &str) -> Result<Self> {
        let (mut hosts, mut each) = (Self::parse_list(nodes)?, Vec::new());
        for item in counts.split(',') {
            let (count, times) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
            let both = line::count(count).ok().zip(times.parse::<usize>().ok());
            let (count, times) =
                both.with_context(|| format!("{counts:?} is not a list of counts"))?;
            each.extend(std::iter::repeat_n(count, times.min(MAX_HOSTS)));
        }
        for (at, (_, slots)) in hosts.0.iter_mut().enumerate() {
            *slots = each.get(at).or(each.last()).copied();
        }
        Ok(hosts)
    }

    pub fn list(&self) -> &[(String, Option<usize>)] {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Gives each host another number of slots, and leaves out those with none.
    pub fn with_slots(&self, slots: impl Fn(&str, usize) -> usize) -> Option<Self> {
        let all =
            self.0.iter().map(|(name, own)| (name.clone(), Some(slots(name, own.unwrap_or(1)))));
        Some(Self(all.filter(|(_, slots)| *slots > Some(0)).collect()))
            .filter(|it| !it.0.is_empty())
    }

    pub fn slots(&self) -> Option<usize> {
        (!self.0.is_empty())
            .then(|| self.0.iter().map(|it| it.1.unwrap_or(1)).sum::<usize>().min(MAX_RANKS))
    }

    /// Returns each rank's host, after rotating the list by `rotation` hosts. Hosts are filled in
    /// order. If there are more ranks than slots, they are spread in proportion to the slots.
    pub fn assign(&self, world: usize, rotation: usize) -> Vec<String> {
        let hosts = self.0.iter().cycle().skip(rotation).take(self.0.len());
        let slots: Vec<&String> = hosts
            .flat_map(|(name, slots)| std::iter::repeat_n(name, slots.unwrap_or(1)))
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

    #[test]
    fn each_schedulers_hostfile_has_its_own_meaning() {
        let table: &[(&str, &[(&str, usize)])] = &[
            ("node01 max_slots=4", &[("node01", 4)]),
            ("node01 slots=2 max-slots=4 // spare", &[("node01", 2)]),
            ("node01 cpu=2\nnode02 count=3 user=ci", &[("node01", 2), ("ci@node02", 3)]),
            ("node01:4:ifhn=node01-ib\nnode02:2 binding=rr", &[("node01", 4), ("node02", 2)]),
            ("gpu[01-02] slots=4", &[("gpu01", 4), ("gpu02", 4)]),
            ("gpu[09-10,7],cpu*2", &[("gpu09", 1), ("gpu10", 1), ("gpu7", 1), ("cpu", 2)]),
            ("a[1, 5], b[4] ,c slots=2", &[("a1", 2), ("a5", 2), ("b4", 2), ("c", 2)]),
            ("a:2, b,\nc", &[("a", 2), ("b", 1), ("c", 1)]),
            ("r[1-2]n[3]-ib", &[("r1n3-ib", 1), ("r2n3-ib", 1)]),
            ("a.example\na.example\nb np=2", &[("a.example", 2), ("b", 2)]),
            ("node01 4 all.q@node01 UNDEFINED\nb 2 q@b 0,0:0,1", &[("node01", 4), ("b", 2)]),
        ];
        for (text, hosts) in table {
            let hosts =
                hosts.iter().map(|&(name, slots)| (name.into(), Some(slots).filter(|it| *it > 1)));
            assert_eq!(Hosts::parse(text).unwrap(), Hosts(hosts.collect()), "{text}");
        }
        for parse in [Hosts::parse, Hosts::parse_list] {
            let names = ["g-a1", "g-a2", "g-a5", "g-b1", "g-b4"];
            assert!(parse("g-a[1-2,5], g-b[1,4]").unwrap().names().eq(names));
        }
        assert_eq!(Hosts::parse_list("g[1,2]:2,b slots=3").unwrap().slots(), Some(7));
    }

    #[test]
    fn an_allocation_gives_each_node_its_count() {
        let hosts = |counts| Hosts::of_allocation("g[1-3]", counts).unwrap();
        assert_eq!(hosts("2(x2),1"), Hosts::parse_list("g1:2,g2:2,g3:1").unwrap());
        assert_eq!(hosts("8"), Hosts::parse_list("g[1-3]:8").unwrap());
    }

    #[test]
    fn a_bad_line_is_refused_with_its_cause() {
        for (text, cause) in [
            ("gpu[04-01]", "bad range"),
            ("gpu[01-04", "bad range"),
            ("gpu[0-99999999999]", "limit"),
            ("a:2 slots=3", "cannot use"),
            ("a b", "cannot use"),
            ("a user=-oProxy", "not a host name"),
        ] {
            tpgate_testing::assert_refused(Hosts::parse(text), &["line 1", cause]);
        }
    }

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn both_spellings_mean_the_same(name in "[a-z][a-z0-9.-]{0,9}", slots in 1..99usize, gap in "[ \t]{1,3}") {
            let wanted = Hosts(vec![(name.clone(), Some(slots))]);
            prop_assert_eq!(&Hosts::parse(&format!("{gap}{name}{gap}Slots{gap}={gap}{slots}#x")).unwrap(), &wanted);
            prop_assert_eq!(&Hosts::parse(&format!("{name}:{slots}{gap}")).unwrap(), &wanted);
        }

        #[test]
        fn no_host_name_can_be_mistaken_for_a_flag_or_a_list(line in r"[-a,;:= #$1s*\[\]]{0,12}") {
            let names = Hosts::parse(&line).map(|hosts| hosts.assign(1, 0)).unwrap_or_default();
            prop_assert!(names.iter().all(|name| !name.starts_with('-') && !name.contains([',', ';', '$', ':'])));
        }
    }
}
