//! Runs a case once: chunked prefill, then the receipt, then decoding.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use tpgate_base::{digest::Digest, ids::TokenId, progress, text, vote::Vote};
use tpgate_checkpoint::Tokenizer;
use tpgate_evidence::{
    CaseRecord, DeviceId, Event, Output, Pick, Real, Receipt, Task, Timing,
    capture::{self, Table},
    golden::Step,
};
use tpgate_kernels::{Kernels, KvCache, Tensor};
use tpgate_model::{ForwardPass, LayerState, Observer};
use tpgate_numerics::{
    Values, adjustments::penalise_repeats, seeded::SplitMix64, standing::Logits,
};

use crate::{
    check::{Checks, RunChecks},
    fault::{FaultInjector, Faulty, KernelUse},
};

pub struct CaseRunner<'a> {
    pub checks: &'a Checks<'a>,
    pub injector: &'a FaultInjector<'a>,
    pub tokenizer: &'a Tokenizer,
    /// This rank's host and device.
    pub location: (&'a str, &'a DeviceId),
    pub print_receipts: bool,
    pub save_logits: bool,
}

struct Run<'a> {
    runner: &'a CaseRunner<'a>,
    case: &'a CaseRecord,
    run_checks: RunChecks<'a>,
    state: Vec<LayerState>,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

impl CaseRunner<'_> {
    pub fn run(&self, case: &CaseRecord, index: usize) -> Result<()> {
        let Checks { sink, kernels, model, .. } = *self.checks;
        sink.record(Event::Run(index));
        self.injector.begin(case.schedule());
        let run_checks = self.checks.begin(case, index);
        let state = model.new_state(case.settings.kv_rows);
        let mut run = Run { runner: self, case, run_checks, state };
        let (began, waited) = (Instant::now(), progress::waited());
        let hidden = run.prefill(index)?;
        // Kernels run asynchronously, so the prefill is only known to be over once a result is read
        // back.
        kernels.download(&hidden)?;
        let prefill = began.elapsed() - run.run_checks.elapsed;

        let is_saving = self.save_logits && index == 0;
        let (mut output, mut saved) = (Output::default(), Vec::new());
        let (name, cols) = if case.settings.task == Task::Embedding {
            saved = model.embedding(kernels, &hidden)?;
            (output.embedding, output.logits_digest) = (Real::all(&saved), Digest::of(&saved));
            ("embedding", saved.len())
        } else {
            run.decode(hidden, &mut output, is_saving.then_some(&mut saved))?;
            ("logits", self.checks.reference.checkpoint.config.vocab_size)
        };
        run.run_checks.flush(true)?;
        let working = began.elapsed() - run.run_checks.elapsed;
        let waiting = progress::waited() - waited - run.run_checks.waited;
        output.busy_ms = milliseconds(working.saturating_sub(waiting));
        output.timing = Timing {
            prefill_ms: milliseconds(prefill),
            decode_ms: milliseconds(working - prefill),
            checks_ms: milliseconds(run.run_checks.elapsed),
        };
        output.text = self.tokenizer.decode(&output.tokens(), true)?;
        if is_saving {
            let file =
                capture::encode(&[(name, &Table { cols, values: Values::Real(saved) })], None)?;
            sink.attach(&format!("{}.logits.safetensors", text::word(&case.name)), &file);
        }
        sink.record(Event::Output(output));
        Ok(())
    }
}

impl Run<'_> {
    fn pass<T>(
        &mut self,
        work: impl FnOnce(&mut ForwardPass, &mut [LayerState]) -> Result<T>,
    ) -> Result<T> {
        let (checks, injector) = (self.runner.checks, self.runner.injector);
        let mut pass = ForwardPass {
            kernels: &Faulty((checks.kernels, KernelUse::Model), injector),
            collective: &Faulty(checks.collective, injector),
            observer: &mut Faulty(&mut self.run_checks as &mut dyn Observer, injector),
        };
        work(&mut pass, &mut self.state)
    }

    fn forward(&mut self, tokens: &[TokenId], start: usize) -> Result<Tensor> {
        self.run_checks.flush(false)?;
        let model = self.runner.checks.model;
        self.pass(|pass, state| model.forward(pass, state, tokens, start))
    }

    fn prefill(&mut self, run: usize) -> Result<Tensor> {
        let (runner, case, schedule) = (self.runner, self.case, self.case.schedule());
        let (mut fed, mut chunks, mut hidden) = (Vec::new(), Vec::new(), None);
        for (chunk, step) in schedule.steps(case.prompt.len()).enumerate() {
            progress::update(|progress| progress.chunk = Some((chunk, schedule.chunks())));
            let (tokens, reported) =
                runner.injector.chunk_tokens(&case.prompt, schedule, step.clone());
            hidden = Some(self.forward(tokens, step.start)?);
            fed.extend(reported);
            chunks.push((step.start, tokens.len()));
        }
        progress::update(|progress| progress.chunk = None);
        let caches = self.state.iter().filter_map(LayerState::cache);
        let receipt = Receipt {
            rank: runner.checks.peers.rank,
            world: runner.checks.peers.world,
            host: runner.location.0.to_owned(),
            device: runner.location.1.to_owned(),
            case: case.name.clone(),
            run,
            // A model whose layers are all DeltaNet has no KV cache to ask.
            kv_rows: caches.clone().map(KvCache::capacity).min().unwrap_or(case.settings.kv_rows),
            kv_rows_used: caches.map(KvCache::rows).collect(),
            digest: Digest::of_tokens(&fed),
            chunks,
        };
        if runner.print_receipts {
            text::print_error(&receipt.to_string());
        }
        runner.checks.sink.record(Event::Receipt(receipt));
        hidden.ok_or_else(|| anyhow::anyhow!("the prompt is empty"))
    }

    fn decode(
        &mut self,
        mut hidden: Tensor,
        output: &mut Output,
        mut saved: Option<&mut Vec<f32>>,
    ) -> Result<()> {
        let (checks, case, settings) = (self.runner.checks, self.case, &self.case.settings);
        let (mut random, mut seen) =
            (SplitMix64(settings.seed), BTreeSet::from_iter(case.prompt.iter().copied()));
        let mut golden = case.oracle.golden.as_ref().map_or(&[][..], |golden| &golden.steps);
        for position in case.prompt.len() - 1.. {
            let mut logits = self.pass(|pass, _| checks.model.logits(pass, &hidden, position))?;
            let mut values = checks.kernels.read(&logits)?;
            output.logits_digest = output.logits_digest.then(Digest::of(&values).0);
            saved.iter_mut().for_each(|saved| saved.extend(&values));
            if settings.repetition_penalty != 1.0 {
                penalise_repeats(&mut values, &seen, settings.repetition_penalty);
                logits = checks.kernels.tensor(1, values.len(), values.clone())?;
            }
            let pick = self.pick(&logits, &values, random.unit(), golden.first())?;
            let taken = pick.taken;
            golden = golden
                .split_first()
                .filter(|(step, _)| step.token == taken)
                .map_or(&[], |(_, rest)| rest);
            output.picks.push(pick);
            if output.picks.len() >= settings.max_new_tokens || settings.eos.contains(&taken) {
                break;
            }
            seen.insert(taken);
            self.run_checks.generated(taken);
            hidden = self.forward(&[taken], position + 1)?;
        }
        Ok(())
    }

    /// Picks the next token. Every rank samples for itself, and all continue with the token that
    /// has the most votes. A rank whose own token nearly ties with the golden's votes for the
    /// golden's.
    fn pick(
        &self,
        logits: &Tensor,
        values: &[f32],
        draw: f32,
        step: Option<&Step>,
    ) -> Result<Pick> {
        let (checks, sampling) = (self.runner.checks, self.case.settings.sampling);
        let kernels = Faulty((checks.kernels, KernelUse::Model), self.runner.injector);
        let own = kernels.sample(logits, sampling.as_ref(), draw)?;
        let logit = |token: TokenId| values.get(token.index()).copied().unwrap_or(f32::NAN);
        let (golden, precision) = (&self.case.oracle.golden, checks.setup.coarsest_precision());
        let tied = |step: &&Step| golden.iter().any(|it| it.nearly_ties(step, own, precision));
        let preferred = step.filter(tied).map_or(own, |step| step.token);
        let votes = checks.peers.all_gather("token", &preferred.0.min(values.len() as u32 - 1))?;
        let vote = Vote::weighted(votes.into_iter().map(|id| (TokenId(id), 1)));
        let taken = vote.leader().copied().unwrap_or(own);
        let standing = sampling
            .filter(|_| own.index() < values.len())
            .map(|it| it.standing(&Logits::exact(values), own, false));
        let own_logit = logit(own);
        let golden_top = step.iter().flat_map(|step| &step.top);
        Ok(Pick {
            own,
            taken,
            finite: own_logit.is_finite()
                && values.iter().fold(true, |all, value| all & value.is_finite()),
            above: values.iter().filter(|&&other| other > own_logit).count(),
            mass_above: Real(standing.map_or(0.0, |it| it.mass_above)),
            relative: Real(standing.map_or(1.0, |it| it.relative)),
            golden_logits: golden_top.map(|(token, _)| Real(logit(*token))).collect(),
        })
    }
}
