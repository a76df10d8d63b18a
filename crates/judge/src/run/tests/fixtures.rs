//! Builds the synthetic evidence of a clean run, and has helpers that put faults into it.

use std::collections::BTreeMap;

use tpgate_base::{
    digest::Digest,
    ids::{Op, Rank, Site, TokenId},
};
use tpgate_evidence::{
    Finding, Oracle, Probe, Task,
    golden::{Golden, Step},
    measurement::{Measurement, Reading, Stage, Statistic},
    *,
};
use tpgate_numerics::precision::{Numerics, Precision};

use crate::verdict::Verdict;

pub const ATTENTION: Site = Site { layer: Some(tpgate_base::ids::Layer(0)), op: Op::Attention };
pub const MLP: Site = Site { layer: Some(tpgate_base::ids::Layer(0)), op: Op::Mlp };
const SITES: [Site; 4] = [Site::EMBED, ATTENTION, MLP, Site::LOGITS];
pub const PROMPT: usize = 20;

pub fn ids(ids: impl IntoIterator<Item = u32>) -> Vec<TokenId> {
    ids.into_iter().map(TokenId).collect()
}

fn case() -> CaseRecord {
    let prompt = ids(100..100 + PROMPT as u32);
    let step = |id| Step {
        token: TokenId(id),
        top: vec![(TokenId(id), 5.0), (TokenId(9), 1.0)],
        rms: 1.0,
    };
    let golden = Golden {
        made_at: None,
        schema: 2,
        made_by: String::new(),
        precision: Precision::Fp32,
        prompt_token_ids: prompt.clone(),
        steps: vec![step(1), step(2)],
        text: String::new(),
        embedding: None,
        digests: BTreeMap::new(),
        config: Some(golden::Json(serde_json::json!({}))),
        eos_token_ids: Some(ids([7])),
    };
    CaseRecord {
        name: "france".into(),
        pieces: prompt.iter().map(|&id| (id, format!("<{id}>"))).collect(),
        prompt,
        settings: Settings {
            task: Task::TextGeneration,
            chunk: 8,
            kv_rows: 64,
            max_new_tokens: 2,
            sampling: None,
            repetition_penalty: 1.0,
            seed: 0,
            runs: 2,
            eos: ids([7]),
        },
        oracle: Oracle { golden: Some(golden), ..Oracle::default() },
        bare_prompt_tokens: None,
        make_golden: Some("make it".into()),
        golden_config_differences: Vec::new(),
    }
}

/// Rank 0 checks every rank and the sums, and rank 1 checks rank 0.
fn window(rank: Rank, world: usize, positions: std::ops::Range<usize>) -> Event {
    let subjects = match rank.0 {
        0 => 0..world,
        1 => 0..1,
        _ => 0..0,
    };
    let mut window = Window { positions: positions.clone(), calls: 3, ..Window::default() };
    for site in SITES {
        let rows = case().schedule().at(site, positions.clone());
        if !rows.is_empty() {
            let measured =
                |rank| Measurement::new(site, Stage::PartialBits, Rank(rank), rows.len());
            window.parity.extend(subjects.clone().map(measured));
            let error = Peaks::of(rows.start, vec![0.0; rows.len()]);
            window.sums.extend((rank.0 == 0).then_some(Sum { site, error, split: None }));
        }
    }
    Event::Window(window)
}

fn journal(rank: Rank, world: usize) -> Journal {
    let (host, device, case) = (format!("node{rank}"), DeviceId::Cpu, case());
    let hello = Hello {
        schema: SCHEMA,
        run_id: "run".into(),
        rank,
        world,
        host: host.clone(),
        device: device.clone(),
        backend: "cpu".into(),
        collective: "mpi".into(),
        ..Hello::default()
    };
    let numerics = Numerics { precision: Precision::Fp32, exact: false };
    let setup = Setup {
        config: [("head_dim".into(), "8".into())].into(),
        numerics,
        backend: "cpu".into(),
        same_kernels: true,
        sites: SITES.into(),
        cases: 1,
        sketch_key: Digest(1),
        expert_parallel: false,
        reduce_precision: Precision::Fp32,
        sum_order_varies: false,
        quantizing: Default::default(),
    };
    let shard = |owner: Rank| {
        (owner, [("o".to_owned(), Digest(owner.0 as u64)), ("down".to_owned(), Digest(1))].into())
    };
    let files = [("o".into(), (ATTENTION, Digest(1))), ("down".into(), (MLP, Digest(2)))].into();
    let shards = vec![shard(rank), shard(rank.next(world))];
    let notes = vec!["a note".into()];
    let model =
        ModelRecord { suite: 0, model: None, revision: None, setup, notes, parity_unchecked: None };
    let mut events = vec![
        Event::Hello(hello),
        Event::Agenda(Agenda {
            cases: vec![PlannedCase { name: case.name.clone(), ..PlannedCase::default() }],
            ..Agenda::default()
        }),
        Event::Link(vec![Probe { elements: 1, bus_bandwidth: 1, ..Probe::default() }]),
        Event::Model(model.into()),
        Event::Weights(WeightsRecord { files, shards, disputed: None }),
        Event::Case(case.clone().into()),
    ];
    let pick = |id| Pick {
        own: TokenId(id),
        taken: TokenId(id),
        finite: true,
        relative: Real(1.0),
        golden_logits: Real::all(&[5.0, 1.0]),
        ..Pick::default()
    };
    for run in 0..case.settings.runs {
        let (digest, chunks) = (Digest::of_tokens(&case.prompt), vec![(0, 8), (8, 8), (16, 4)]);
        events.extend([
            Event::Run(run),
            window(rank, world, 0..16),
            Event::Receipt(Receipt {
                rank,
                world,
                host: host.clone(),
                device: device.clone(),
                case: case.name.clone(),
                run,
                kv_rows: 64,
                kv_rows_used: vec![PROMPT],
                digest,
                chunks,
            }),
            window(rank, world, 16..PROMPT + 1),
            Event::Output(Output {
                picks: vec![pick(1), pick(2)],
                text: "Paris, France".into(),
                busy_ms: 1000.0,
                ..Output::default()
            }),
        ]);
    }
    events.extend([Event::CaseEnd {}, Event::Done { order: None }]);
    Journal { rank, events, damage: None }
}

pub fn clean(world: usize) -> Evidence {
    let journals = Rank::all(world).map(|rank| journal(rank, world)).collect();
    Evidence { id: "run".into(), world, incident: None, journals, soak: None }
}

/// `edit!(evidence, ranks, Variant(record) => change)` changes every such event of those ranks.
macro_rules! edit {
    ($evidence:expr, $ranks:expr, $variant:ident($record:ident) => $change:expr) => {
        for rank in $ranks {
            for event in &mut $evidence.journals[rank].events {
                if let tpgate_evidence::Event::$variant($record) = event {
                    $change;
                }
            }
        }
    };
}
pub(super) use edit;

/// The errors of the first window's sums, of which only one is not 0.
pub fn peak(position: usize, size: f32) -> Peaks {
    Peaks { rows: 16, peaks: vec![(position, Real(size))] }
}

/// One token's error, where the bound is 2e-4.
pub fn error(position: usize, size: f32) -> Reading {
    Reading::of_token(Statistic::Error, position, size, 2e-4)
}

/// Changes what rank 0 measured of `subject` at `site`, in the first window of each run.
pub fn measured(
    evidence: &mut Evidence,
    subject: usize,
    site: Site,
    change: impl Fn(&mut Measurement),
) {
    edit!(evidence, [0], Window(window) => for measured in &mut window.parity {
        if window.positions.start == 0 && (measured.site, measured.rank.0) == (site, subject) {
            change(measured);
        }
    });
}

pub fn set_parity_error(evidence: &mut Evidence, subject: usize, site: Site, error: Reading) {
    measured(evidence, subject, site, |it| it.readings = vec![error]);
}

/// A clean run of four ranks, except that rank 1 has this error at the MLP.
pub fn wrong_at_mlp(error: Reading) -> Evidence {
    let mut evidence = clean(4);
    set_parity_error(&mut evidence, 1, MLP, error);
    evidence
}

/// Adds a recheck to every rank's journal. A checker records `error` for a subject if
/// `wrong(checker, subject)` is true, and no error otherwise.
pub fn rechecked(
    mut evidence: Evidence,
    site: Site,
    error: Reading,
    wrong: impl Fn(usize, usize) -> bool,
) -> Evidence {
    for (checker, journal) in evidence.journals.iter_mut().enumerate() {
        let measured = |subject: Rank| Measurement {
            readings: Vec::from_iter(wrong(checker, subject.0).then_some(error)),
            ..Measurement::new(site, Stage::PartialBits, subject, 16)
        };
        let parity = Rank::all(evidence.world).map(measured).collect();
        journal.events.insert(8, Event::Recheck(Recheck { parity }));
    }
    evidence
}

/// Asserts that the evidence fails this check, that these ranks are blamed, and that the first
/// finding contains `words`. It returns that finding.
#[track_caller]
pub fn fails(evidence: &Evidence, check: Check, ranks: &[usize], words: &str) -> Finding {
    let Verdict { verdict, blamed_ranks, findings, .. } = crate::judge(evidence);
    assert_eq!(verdict, crate::verdict::Outcome::Fail);
    let blamed: Vec<usize> = blamed_ranks.iter().map(|rank| rank.0).collect();
    assert_eq!((findings[0].check, &blamed[..]), (check, ranks), "{findings:#?}");
    assert!(findings[0].message.contains(words), "{findings:#?}");
    findings[0].clone()
}

/// Builds clean evidence for four ranks, and then applies one `edit!` to it.
macro_rules! with {
    ($($edit:tt)*) => {{
        let mut evidence = clean(4);
        edit!(evidence, $($edit)*);
        evidence
    }};
}
pub(super) use with;

pub const ALL: [usize; 4] = [0, 1, 2, 3];

pub fn passes(evidence: &Evidence) -> bool {
    crate::judge(evidence).verdict == crate::verdict::Outcome::Pass
}

/// Whether the evidence passes, and this check was among those that ran.
pub fn passes_check(evidence: &Evidence, check: Check) -> bool {
    passes(evidence) && crate::judge(evidence).cases[0].checks_run.contains(&check)
}
