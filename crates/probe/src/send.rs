//! Sends a round's requests, several at a time.

use std::{
    sync::{
        Condvar, Mutex, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::UNIX_EPOCH,
};

use anyhow::Result;
use tpgate_base::{ids::TokenId, sync::lock};
use tpgate_evidence::probe::{Answer, Exchange, Outcome, Request, Round};
use tpgate_manifest::Case;

use crate::{Server, Traffic, client::Failure, dialect::Planned, handshake::is_turned_down};

/// A prompt that a server refuses is halved, if it is ours and has more tokens than this.
const SHORTENED_ABOVE: usize = 200;
/// How many tokens are shown before and after a difference between two prompts.
const SHOWN: usize = 8;

struct Sending<'a> {
    server: &'a Server<'a>,
    /// It keeps this round's requests apart from all others in the server's cache.
    salt: String,
    /// Whether a request has hung. Each further one would only cost the same wait again.
    has_hung: AtomicBool,
    /// The tokens of the requests that are under way, and the signal that one has ended.
    under_way: (Mutex<usize>, Condvar),
}

impl Server<'_> {
    /// `progress` is told how many of the requests are done.
    pub fn send(
        &self,
        traffic: Traffic,
        concurrency: usize,
        progress: &(dyn Fn(&str, usize, usize) + Sync),
    ) -> Result<Round> {
        let Traffic { seed, planned, left_out, .. } = traffic;
        let salt = format!("tpgate-{:08x}{:08x}", crate::random()?, crate::random()?);
        let (sending, done) = (
            Sending { server: self, salt, has_hung: false.into(), under_way: Default::default() },
            Mutex::new(Vec::new()),
        );
        // A server with few slots keeps a prefix only if nothing else comes in between.
        for (shares_cache, threads) in [(false, concurrency), (true, 1)] {
            let own = Vec::from_iter(
                planned.iter().enumerate().filter(|it| it.1.shares_cache == shares_cache),
            );
            let next = AtomicUsize::new(0);
            let work = || {
                while let Some(&(index, it)) = own.get(next.fetch_add(1, Relaxed)) {
                    let exchange = sending.when_it_fits(it, || {
                        let sent = UNIX_EPOCH.elapsed().ok().map(|it| it.as_secs_f64());
                        Exchange { sent, ..sending.exchange(index, it.clone()) }
                    });
                    let mut done = lock(&done);
                    progress("sending requests", done.len(), planned.len());
                    done.push((index, exchange));
                }
            };
            thread::scope(|scope| {
                (0..threads.min(own.len())).for_each(|_| drop(scope.spawn(work)))
            });
        }
        let mut done = std::mem::take(&mut *lock(&done));
        done.sort_by_key(|it| it.0);
        let exchanges = done.into_iter().map(|it| it.1).chain(left_out).collect();
        Ok(Round { seed, weight: 1, exchanges, ..Round::default() })
    }
}

impl Sending<'_> {
    /// Some servers share one context among all their requests, and fail those that do not fit.
    fn when_it_fits<T>(&self, planned: &Planned, send: impl FnOnce() -> T) -> T {
        let (tokens, ended) = &self.under_way;
        let own = planned.request.prompt.len() + planned.request.max_tokens;
        let room = self.server.served.context.unwrap_or(usize::MAX).saturating_sub(own);
        *ended
            .wait_while(lock(tokens), |others| *others > room)
            .unwrap_or_else(PoisonError::into_inner) += own;
        let result = send();
        *lock(tokens) -= own;
        ended.notify_all();
        result
    }

    fn exchange(&self, index: usize, mut planned: Planned) -> Exchange {
        let _span =
            tracing::debug_span!("probe", case = ?planned.request.case, request = index).entered();
        let salt =
            if planned.shares_cache { self.salt.clone() } else { format!("{}-{index}", self.salt) };
        let dialect = if planned.is_chat() { &self.server.chat } else { &self.server.completions };
        let outcome = loop {
            let Some(dialect) = dialect.as_ref().filter(|_| !self.has_hung.load(Relaxed)) else {
                break Outcome::LeftOut("an earlier request hung".to_owned());
            };
            let failure = match self.server.ask(dialect, &planned, &salt) {
                Ok(answer) => return self.answered(planned, answer),
                Err(failure) => failure,
            };
            self.has_hung.fetch_or(matches!(failure, Failure::Hung(_)), Relaxed);
            let is_declined = is_turned_down(&failure)
                && matches!(failure, Failure::Refused(status, _) if status.is_client_error());
            let is_extra = planned.case.tools.is_some() || planned.case.enable_thinking.is_some();
            match self.plainer(&planned).filter(|_| is_declined) {
                Some(plainer) => planned = plainer,
                None if is_declined && planned.is_optional && is_extra => {
                    break Outcome::LeftOut(failure.to_string());
                }
                None => break Outcome::Failed(failure.to_string()),
            }
        };
        Exchange::new(planned.request, outcome)
    }

    /// What to try in place of a request that the server has declined.
    fn plainer(&self, planned: &Planned) -> Option<Planned> {
        let (length, own) = (planned.request.prompt.len(), planned.clone());
        if planned.case.tools.is_some() {
            // A server that has no parser for tool calls still puts the tools in the prompt.
            return planned
                .tool_choice
                .is_none()
                .then_some(Planned { tool_choice: Some("none"), ..own });
        }
        if planned.is_streamed {
            return Some(Planned { is_streamed: false, ..own });
        }
        // Only a server that has not said how long a request may be is excused for refusing one.
        if !planned.is_optional || self.server.served.context.is_some() || length <= SHORTENED_ABOVE
        {
            return None;
        }
        let case = self.server.case_of(planned.request.prompt[..length / 2].to_vec()).ok()?;
        let prompt = self.server.model.prompt(&case).ok().filter(|it| it.len() < length)?;
        Some(Planned { case, request: Request { prompt, ..own.request }, ..own })
    }

    fn answered(&self, Planned { mut request, case, .. }: Planned, answer: Answer) -> Exchange {
        let (model, mut difference) = (self.server.model, None);
        if let Some(ids) = answer.prompt_ids.as_ref().filter(|it| **it != request.prompt) {
            // A template may print the date, and the server's may be another.
            let dated =
                model.prompt(&Case { expected_prompt_token_ids: Some(ids.clone()), ..case });
            request.prompt = dated.unwrap_or(request.prompt);
            let at = ids.iter().zip(&request.prompt).take_while(|(a, b)| a == b).count();
            let around = |ids: &[TokenId]| {
                let shown = &ids[at.saturating_sub(SHOWN)..ids.len().min(at + SHOWN)];
                self.server
                    .client
                    .without_key(&model.tokenizer.decode(shown, false).unwrap_or_default())
            };
            difference = (*ids != request.prompt).then(|| [around(ids), around(&request.prompt)]);
        }
        Exchange { difference, ..Exchange::new(request, Outcome::Answered(answer)) }
    }
}
