//! A fleet with `--serve`, which starts the user's server once on each host.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use tpgate_base::{
    exit::Exit,
    text::{self, printable},
};
use tpgate_evidence::{Finding, FindingKind};
use tpgate_judge::verdict::{
    RunInfo, Verdict,
    fleet::{Fleet, Links, Map, State, Suspect},
};

use super::{
    Args, GroupRun,
    cause::Slot,
    drain,
    hosts::{self, Host},
    jobs::{self, Launch},
};
use crate::{
    serve::{JUDGED_BY, Secrets},
    supervise::Supervisor,
};

/// So many facts in which a suspect differs from a cleared host are shown.
const MAX_DIFFERENCES: usize = 8;

pub fn run(args: &Args, flags: &[String]) -> Result<Exit> {
    let Args { serve, cases, start, .. } = args;
    serve.check(flags)?;
    let [command] = &serve.commands[..] else {
        bail!("a fleet takes one --serve; a night compares several")
    };
    let (mut hosts, supervisor) = (hosts::read(start, &cases.options)?, Supervisor::new()?);
    // This fails now if the MPI launcher is missing.
    start.argv(1, &[], &[])?;
    let launch = |command: &str, host: usize| {
        let mut argv = serve.job_argv(command, (cases, start), flags)?;
        argv.extend(
            [format!("--on={}", hosts[host].name)].into_iter().chain(start.launcher_flags(&[])),
        );
        let (name, slots) = (format!("serve-{}", host + 1), vec![Slot { host, index: 0 }]);
        anyhow::Ok(Launch { name, slots, argv, environment: None })
    };
    let launches =
        |command| (0..hosts.len()).map(|at| launch(command, at)).collect::<Result<Vec<_>>>();
    if start.dry_run {
        launches(&Secrets::of(command).shown)?
            .into_iter()
            .for_each(|it| text::print(&text::shell_line(it.argv)));
        return Ok(Exit::Passed);
    }
    let (launches, claimed) =
        (launches(command)?, super::create_folder(&cases.options, "serve-1.log")?);
    text::print(&format!("fleet: a server on each of {} hosts", hosts.len()));
    let ended = jobs::run_all(&claimed.path, &launches, &supervisor)?;
    let run = |(Launch { name, slots, .. }, ended)| {
        Some(GroupRun { round: 0, name, slots, ended: ended?, objection: None })
    };
    let runs =
        Vec::from_iter(launches.into_iter().zip(ended).filter_map(|it: (_, Option<_>)| run(it)));
    if let Some(first) = runs.first().filter(|_| supervisor.signal().is_none()) {
        ensure!(
            runs.iter().any(|it| it.ended.is_ok()),
            "no host can run the job; for {}: {}",
            hosts[0].bare_name(),
            first.failure()
        );
    }
    for (run, verdict) in runs.iter().filter_map(|it| Some((it, it.own_pass()?))) {
        let own = &mut hosts[run.slots[0].host];
        own.slots = own.slots.max(verdict.world_size);
    }
    let cleared = runs.iter().filter(|it| it.passed()).map(|it| hosts[it.slots[0].host].line());
    super::publish(
        &claimed.path,
        &verdict(&hosts, &runs, &claimed.path),
        &String::from_iter(cleared),
    )
}

/// `cleared` is a job that passed. Without one, a failure says nothing of its host.
fn finding(
    host: &str,
    run: &GroupRun,
    cleared: Option<(&str, &Verdict)>,
    folder: &Path,
) -> Finding {
    let unknown = Finding::new(FindingKind::RankMissing, [], run.failure());
    let own = run.first_finding().unwrap_or(&unknown);
    let mut lines = vec![match cleared {
        Some(_) => format!("{host} is at fault: its server failed, and another host's passed"),
        None => format!(
            "the server failed on {host} and passed nowhere, so look first at what the hosts share"
        ),
    }];
    lines.extend(own.message.lines().map(str::to_owned));
    if let Some(((other, good), bad)) =
        cleared.zip(run.ended.as_ref().ok().filter(|it| it.cases.len() > 2))
    {
        let [bad, good] = [bad, good].map(|it| {
            let mut facts = it.facts();
            facts.retain(|name, _| !["hosts", "devices"].contains(&&**name));
            facts
        });
        let differences = text::differences(&bad, &good).into_iter().take(MAX_DIFFERENCES);
        lines.extend(differences.map(|it| printable(&format!("beside {other}: {it}"))));
    }
    lines.push(printable(&format!("see {}.log", folder.join(&run.name).display())));
    Finding { case: None, message: lines.join("\n"), ..own.clone() }
}

fn verdict(hosts: &[Host], runs: &[GroupRun], folder: &Path) -> Verdict {
    let name = |run: &GroupRun| hosts[run.slots[0].host].bare_name();
    let (passed, failed): (Vec<_>, Vec<_>) = runs.iter().partition(|it| it.passed());
    let example = passed.first().and_then(|it| Some((name(it), it.own_pass()?)));
    let mut findings =
        Vec::from_iter(failed.iter().map(|it| finding(name(it), it, example, folder)));
    findings.extend((runs.len() < hosts.len()).then(|| {
        Finding::new(
            FindingKind::Interrupted,
            [],
            "the fleet was ended before every host was judged".to_owned(),
        )
    }));
    let suspects = failed.iter().filter(|_| example.is_some()).map(|it| Suspect {
        host: name(it).to_owned(),
        device: None,
        why: it.failure(),
        runs: vec![it.name.clone()],
    });
    let suspects = Vec::from_iter(suspects);
    let state = |(at, host): (usize, &Host)| {
        let state = match runs.iter().find(|it| it.slots[0].host == at).map(GroupRun::passed) {
            Some(true) => State::Cleared,
            Some(false) if example.is_some() => State::Suspect,
            Some(false) => State::Uncleared,
            None => State::Untested,
        };
        (host.bare_name().to_owned(), vec![("its server".to_owned(), state)])
    };
    let judged = || runs.iter().filter_map(|it| it.ended.as_ref().ok());
    let world_size = judged().map(|it| it.world_size).max().unwrap_or(0);
    let info = RunInfo {
        world_size,
        backend: "server".to_owned(),
        collective: "(see each run)".to_owned(),
        ranks: Vec::new(),
    };
    let mut verdict =
        Verdict::combine(info, runs.iter().map(|it| it.case(name(it))).collect(), findings);
    let how = |run: &&GroupRun| {
        Some(format!(
            "{} was judged by {}",
            name(run),
            run.own_pass().filter(|it| it.coverage.is_none())?.facts().get(JUDGED_BY)?
        ))
    };
    verdict.notes = passed.iter().filter_map(how).collect();
    verdict.notes.push(
        "each host's server ran by itself, so only the devices that it uses were tested".to_owned(),
    );
    verdict.fleet = Some(Fleet {
        drain: suspects.iter().map(|it| drain::command(&it.host, "its server is wrong")).collect(),
        suspects,
        cleared: passed.iter().map(|it| name(it).to_owned()).collect(),
        rounds: 1,
        links: Links { ran: 0, total: hosts.len() * (hosts.len() - 1) / 2 },
        map: Map { hosts: hosts.iter().enumerate().map(state).collect(), ..Map::default() },
        ..Fleet::default()
    });
    verdict
}
