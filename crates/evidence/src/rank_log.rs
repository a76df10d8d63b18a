//! Groups the events of one rank's journal by model, case and run.

use std::collections::BTreeMap;

use tpgate_base::ids::Rank;

use crate::{
    Agenda, Call, CaseRecord, Event, Hello, Journal, ModelRecord, Output, PlannedCase, Probe,
    Receipt, Recheck, WeightsRecord, Window,
};

#[derive(Default)]
pub struct RankLog<'a> {
    pub rank: Rank,
    pub hello: Option<&'a Hello>,
    pub agenda: Option<&'a Agenda>,
    /// The cases of the soak that are in the journal, because they did not pass.
    pub soak_cases: Vec<&'a PlannedCase>,
    pub link: Option<&'a [Probe]>,
    pub models: Vec<ModelLog<'a>>,
    pub cases: BTreeMap<&'a str, CaseLog<'a>>,
    /// Errors that belong to no model or case.
    pub errors: Vec<&'a str>,
    pub done: bool,
    /// Why the journal cannot be trusted: the file is damaged, or a record is out of place.
    pub defect: Option<String>,
}

pub struct ModelLog<'a> {
    pub record: &'a ModelRecord,
    pub weights: Option<&'a WeightsRecord>,
    pub errors: Vec<&'a str>,
}

pub struct CaseLog<'a> {
    pub record: &'a CaseRecord,
    /// The model that was opened last before the case.
    pub model: Option<&'a ModelRecord>,
    pub runs: Vec<RunLog<'a>>,
    pub out_of_step: Option<&'a [Call]>,
    pub errors: Vec<&'a str>,
    pub ended: bool,
}

#[derive(Default)]
pub struct RunLog<'a> {
    pub receipt: Option<&'a Receipt>,
    pub windows: Vec<&'a Window>,
    pub recheck: Option<&'a Recheck>,
    pub output: Option<&'a Output>,
}

/// Stores `value` in `slot`. Returns `None` if the slot already had a value.
fn set_once<T>(slot: &mut Option<T>, value: T) -> Option<()> {
    slot.replace(value).is_none().then_some(())
}

impl<'a> RankLog<'a> {
    pub fn of(journal: &'a Journal) -> Self {
        let mut rank_log = Self { rank: journal.rank, ..Self::default() };
        let mut open = None;
        let misplaced =
            journal.events.iter().position(|e| rank_log.add_event(e, &mut open).is_none());
        let misplaced = misplaced.map(|at| format!("record {} is doubled or out of place", at + 1));
        Self { defect: journal.damage.clone().or(misplaced), ..rank_log }
    }

    pub fn model(&self, suite: usize) -> Option<&ModelLog<'a>> {
        self.models.iter().find(|model| model.record.suite == suite)
    }

    /// Stores an event under its model, case or run. Returns `None` if the event is not valid at
    /// this point of the journal. `open` is the name of the case in progress.
    fn add_event(&mut self, event: &'a Event, open: &mut Option<&'a str>) -> Option<()> {
        let case = open.and_then(|name| self.cases.get_mut(name));
        match (event, case) {
            (Event::Runtime(error), Some(case)) => case.errors.push(error),
            (Event::Runtime(error), None) => match self.models.last_mut() {
                Some(model) if model.weights.is_none() && !self.done => model.errors.push(error),
                _ => self.errors.push(error),
            },
            _ if self.done => return None,
            (Event::Hello(hello), None) => set_once(&mut self.hello, hello)?,
            (Event::Agenda(agenda), None) => set_once(&mut self.agenda, agenda)?,
            (Event::Link(probes), None) => set_once(&mut self.link, probes)?,
            (Event::Model(record), None) => {
                self.model(record.suite).is_none().then_some(())?;
                self.models.push(ModelLog { record, weights: None, errors: Vec::new() });
            }
            (Event::Weights(record), None) => {
                set_once(&mut self.models.last_mut()?.weights, record)?
            }
            (Event::SoakCase(planned), None) => self.soak_cases.push(planned),
            (Event::Case(record), None) => {
                let (runs, errors) = (Vec::new(), Vec::new());
                let model = self.models.last().map(|model| model.record);
                let case_log =
                    CaseLog { record, model, runs, out_of_step: None, errors, ended: false };
                self.cases.insert(&record.name, case_log).is_none().then_some(())?;
                *open = Some(&record.name);
            }
            (Event::Done { .. }, None) => self.done = true,
            (Event::CaseEnd {}, Some(case)) => (case.ended, *open) = (true, None),
            (Event::OutOfStep(calls), Some(case)) => set_once(&mut case.out_of_step, calls)?,
            (Event::Run(run), Some(case)) if *run == case.runs.len() => {
                case.runs.push(RunLog::default());
            }
            (Event::Receipt(receipt), Some(case)) => {
                set_once(&mut case.runs.last_mut()?.receipt, receipt)?;
            }
            (Event::Window(window), Some(case)) => case.runs.last_mut()?.windows.push(window),
            (Event::Recheck(recheck), Some(case)) => {
                set_once(&mut case.runs.last_mut()?.recheck, recheck)?
            }
            (Event::Output(output), Some(case)) => {
                set_once(&mut case.runs.last_mut()?.output, output)?
            }
            (Event::Trace(_), Some(_)) => {}
            _ => return None,
        }
        Some(())
    }
}
