//! Plans one round's requests. Each kind is aimed at a way in which servers go wrong.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Task,
    probe::{Exchange, Outcome, Request},
};
use tpgate_manifest::{Case, Manifest};
use tpgate_numerics::{Sampling, seeded::SplitMix64};

use crate::{
    Server,
    dialect::Planned,
    prose::{Prose, ordinary_text},
};

pub const DEFAULT_TOKENS: usize = 7000;
/// How many fixed prompts a default round has, their length, and that of their answers.
const FIXED: (usize, usize, usize) = (26, 10, 9);
/// How many more short requests it has, on which a suspect is followed up, and their tokens.
const SPARE: (usize, usize) = (64, 32);
/// The most of each of those two. With more, the small biases of rounding would show before smaller
/// faults did.
const MOST_SHORT: [usize; 2] = [208, 1024];
/// Chats, edges and cache hits show nothing new with more than this many times their default number.
const MOST_TIMES: usize = 2;
/// Prompts of these lengths end at the usual edges of blocks and chunks, or reach them in decode.
const EDGES: [usize; 8] = [17, 64, 15, 1, 33, 16, 127, 257];
const PREFIX: usize = 272;
/// It is enough for three of the largest usual chunks.
const LONGEST: usize = 16_500;
const SYSTEM: &str = "You keep the records of a small town. Answer in one sentence.";
/// Tokenizers are most often converted wrongly in these.
const AWKWARD: &str = "It's 2,048.50 €  (naïve café)\n\n\tif x<=3: 你好，世界 🙂 WE'LL see";

/// The numbers of fixed and of spare prompts: at least those given, and more if they fit in `tokens`.
fn short_counts(fixed: usize, spare: usize, tokens: usize) -> [usize; 2] {
    let length = FIXED.1 + FIXED.2;
    let fixed =
        fixed.max(tokens * FIXED.0 / (FIXED.0 * length + SPARE.0 * SPARE.1)).min(MOST_SHORT[0]);
    [fixed, spare.max(tokens.saturating_sub(fixed * length) / SPARE.1).min(MOST_SHORT[1])]
}

pub struct Traffic<'a> {
    server: &'a Server<'a>,
    prose: Prose,
    /// The most tokens that one request may have.
    context: usize,
    pub(crate) seed: u64,
    pub(crate) planned: Vec<Planned>,
    pub(crate) left_out: Vec<Exchange>,
}

impl<'a> Traffic<'a> {
    /// Its own requests have `tokens` in their prompts and answers together. The manifests' are more.
    pub fn plan(
        server: &'a Server<'a>,
        seed: u64,
        tokens: usize,
        manifests: &[Manifest],
    ) -> Result<Self> {
        // One server refuses a request that would fill its context to the last token.
        let context = server.model.context().min(server.served.context.unwrap_or(usize::MAX)) - 1;
        ensure!(
            context >= 127,
            "a request may have only {} tokens, and a probe needs 128",
            context + 1
        );
        let (prose, planned, left_out) = (Prose(SplitMix64(seed)), Vec::new(), Vec::new());
        let mut traffic = Self { server, prose, context, seed, planned, left_out };
        let scaled = |count: usize| ((count * tokens + DEFAULT_TOKENS / 2) / DEFAULT_TOKENS).max(1);
        let repeated = |count: usize| scaled(count).min(MOST_TIMES * count);
        // Those that take the most steps come first, so that the others run beside them.
        for _ in 0..scaled(2) {
            let planned = traffic.passage("long-answer", 12, 64.min(tokens / 40))?;
            traffic.planned.push(Planned {
                is_streamed: true,
                wants_prompt_logprobs: false,
                ..planned
            });
        }
        (0..scaled(6).max(2)).try_for_each(|index| traffic.sampled(index))?;
        (0..repeated(1)).try_for_each(|_| traffic.chats())?;
        for length in
            EDGES.into_iter().cycle().take(repeated(EDGES.len())).filter(|it| it + 4 <= context)
        {
            let planned = traffic.passage("edges", length, 4)?;
            traffic.planned.push(planned);
        }
        let offset = f64::from(traffic.prose.0.unit());
        traffic.shared_prefix(PREFIX.min(context - 64).min(tokens / 12), repeated(2))?;
        // The short prompts have their share, and also what one long prompt cannot take.
        let longest = LONGEST.min(context).max(DEFAULT_TOKENS / 2);
        let [fixed, spare] = short_counts(
            scaled(FIXED.0),
            scaled(SPARE.0),
            traffic.left_of(tokens).saturating_sub(longest),
        );
        traffic.short_prompts(fixed, spare, offset)?;
        traffic.long_prompts(traffic.left_of(tokens))?;
        for manifest in manifests {
            let add = |case| {
                traffic
                    .of_manifest(manifest, case)
                    .with_context(|| format!("{}: case {:?}", manifest.label(), case.name))
            };
            manifest.testcases.iter().try_for_each(add)?;
        }
        Ok(traffic)
    }

    fn left_of(&self, tokens: usize) -> usize {
        let own = |it: &Planned| it.request.prompt.len() + it.request.max_tokens;
        tokens.saturating_sub(self.planned.iter().map(own).sum())
    }

    fn request(&self, name: &str, case: Case, max_tokens: usize) -> Result<Planned> {
        let prompt = self.server.model.prompt(&case)?;
        let request = Request { case: name.to_owned(), prompt, max_tokens, ..Request::default() };
        let wants_prompt_logprobs = !case.uses_template();
        Ok(Planned {
            request,
            case,
            wants_prompt_logprobs,
            is_optional: true,
            ..Planned::default()
        })
    }

    fn ids(&self, text: &str, length: usize) -> Result<Vec<TokenId>> {
        let mut ids = self.server.model.tokenizer.encode(text, true)?;
        ids.truncate(length);
        Ok(ids)
    }

    fn plain(&self, name: &str, ids: Vec<TokenId>, max_tokens: usize) -> Result<Planned> {
        self.request(name, self.server.case_of(ids)?, max_tokens)
    }

    fn passage(&mut self, name: &str, length: usize, max_tokens: usize) -> Result<Planned> {
        let text = self.prose.passage(length);
        self.plain(name, self.ids(&text, length)?, max_tokens)
    }

    fn leave_out(&mut self, name: &str, why: &str) {
        let request = Request { case: name.to_owned(), ..Request::default() };
        self.left_out.push(Exchange::new(request, Outcome::LeftOut(why.to_owned())));
    }

    /// One server applies top-p before the temperature, so no request has both.
    fn sampled(&mut self, index: usize) -> Result<()> {
        let plain = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };
        let top_k = if self.server.obeys_top_k { 10 } else { 0 };
        let settings = [
            plain,
            Sampling { temperature: 0.7, top_k, ..plain },
            Sampling { top_p: 0.8, ..plain },
        ];
        let mut planned = self.passage("sampled", 8, 24)?;
        planned.request.sampling = Some(settings[index % settings.len()]);
        self.planned.push(Planned { wants_prompt_logprobs: false, ..planned });
        Ok(())
    }

    fn chats(&mut self) -> Result<()> {
        let [first, second, third] = [(); 3].map(|()| self.prose.sentence());
        if self.server.completions.is_some() {
            let case = Case { prompt: Some(format!("{AWKWARD} {first}")), ..Case::default() };
            self.planned.push(self.request("text", case, 4)?);
        }
        if self.server.chat.is_none() {
            let can_chat = self.server.model.tokenizer.can_chat();
            self.leave_out(
                "chat",
                if can_chat {
                    "the server takes no chats"
                } else {
                    "the checkpoint has no chat template"
                },
            );
            return Ok(());
        }
        let question = format!("Who is meant here? {first}");
        let alone = Case {
            prompt: Some(question.clone()),
            use_chat_template: Some(true),
            ..Case::default()
        };
        let turns = [("user", &*question), ("assistant", &second), ("user", &third)];
        let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
        let tool = json!({"type": "function", "function": {"name": "find_record", "description": "Finds a record.",
            "parameters": {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}}});
        let without = self.server.model.prompt(&alone)?;
        for (name, case) in [
            ("chat", Case { system_prompt: Some(SYSTEM.to_owned()), ..alone.clone() }),
            ("chat-turns", Case { messages: Some(turns.to_vec()), ..Case::default() }),
            ("chat-tools", Case { tools: Some(vec![tool]), ..alone.clone() }),
            ("chat-no-thinking", Case { enable_thinking: Some(false), ..alone.clone() }),
        ] {
            match self.request(name, case, 8) {
                // A template that has no place for tools says nothing of how a server should add them.
                Ok(it) if it.case.tools.is_some() && it.request.prompt == without => {}
                Ok(it) if it.request.prompt.len() + 8 > self.context => {
                    self.leave_out(name, "it does not fit in the server's context")
                }
                Ok(it) => self.planned.push(it),
                Err(error) => self.leave_out(name, &format!("{error:#}")),
            }
        }
        Ok(())
    }

    /// They begin at places that are spread over the text, so that they share the least rounding.
    fn short_prompts(&mut self, fixed: usize, spare: usize, offset: f64) -> Result<()> {
        // Any number of multiples of the golden ratio are spread evenly.
        const STRIDE: f64 = 0.618_033_988_749_895;
        // A prompt's logprobs cost a server less than an answer's.
        let answer = if self.server.plain().has_prompt_logprobs { 1 } else { SPARE.1 / 2 };
        for index in 0..fixed + spare {
            let (place, length, max_tokens) = match index < fixed {
                true => (STRIDE * index as f64, FIXED.1, FIXED.2),
                false => (offset + index as f64 / spare as f64, SPARE.1 - answer, answer),
            };
            let text = ordinary_text(place, length);
            let mut planned = self.plain("many-at-once", self.ids(&text, length)?, max_tokens)?;
            planned.request.is_fixed = index < fixed;
            self.planned.push(planned);
        }
        Ok(())
    }

    /// Each request after the first ends by quoting another part of the prefix, so that its answer
    /// is read from those blocks.
    fn shared_prefix(&mut self, length: usize, hits: usize) -> Result<()> {
        const QUOTE: usize = 8;
        let text = self.prose.passage(length);
        let prefix = self.ids(&text, length)?;
        for index in 0..=hits {
            let start = 1 + index.saturating_sub(1) * (prefix.len() - 2 * QUOTE) / hits;
            let quote = if index == 0 { &[] } else { &prefix[start..start + QUOTE] };
            let mut planned = self.plain(
                "shared-prefix",
                [&prefix, quote].concat(),
                if index == 0 { 1 } else { 8 },
            )?;
            planned.request.follows_prefix = index > 0;
            // A server computes a prompt again if it is asked for its logprobs.
            self.planned.push(Planned {
                shares_cache: true,
                wants_prompt_logprobs: false,
                ..planned
            });
        }
        Ok(())
    }

    /// They take the tokens that are left. Each ends with a quote, which is all that shows of a
    /// server that gives no logprobs for a prompt.
    fn long_prompts(&mut self, mut left: usize) -> Result<()> {
        const NEW: usize = 8;
        // A server that takes only chats adds its template, and text may split into more tokens.
        let spare = if self.server.plain().takes_ids { 0 } else { self.context / 4 };
        while left > 0 {
            let total = left.clamp(64, LONGEST.min(self.context - spare));
            let text = self.prose.passage(total);
            let mut ids = self.ids(&text, total - 2 * NEW)?;
            ids.extend_from_within(ids.len() * 2 / 3..ids.len() * 2 / 3 + NEW);
            let planned = self.plain("long-prompt", ids, NEW)?;
            self.planned.push(Planned { most_alternatives: Some(5), ..planned });
            left = left.saturating_sub(total);
        }
        Ok(())
    }

    fn of_manifest(&mut self, manifest: &Manifest, case: &Case) -> Result<()> {
        ensure!(
            manifest.task != Task::Embedding,
            "a probe cannot judge an embedding; leave this manifest out"
        );
        ensure!(
            self.planned.iter().all(|it| it.request.case != case.name),
            "the probe has a case of that `name` already; rename it"
        );
        let server = self.server;
        let dialect = if case.uses_template() { &server.chat } else { &server.completions };
        let is_sendable =
            dialect.as_ref().is_some_and(|it| it.takes_ids || case.prompt_token_ids.is_none());
        ensure!(is_sendable, "the server does not take this form of prompt; leave the case out");
        let mut planned = self.request(&case.name, case.clone(), case.new_tokens(manifest.task))?;
        let total = planned.request.prompt.len() + planned.request.max_tokens;
        ensure!(
            total <= self.context + 1,
            "it has {total} tokens, and a request may have {}; shorten it",
            self.context + 1
        );
        let unknown = match case.sampling() {
            _ if case.repetition_penalty.is_some_and(|it| it != 1.0) => {
                Some("servers differ in which tokens a repetition penalty counts")
            }
            Some(it) if it.temperature != 1.0 && (it.top_p < 1.0 || it.min_p > 0.0) => {
                Some("servers differ in whether top-p and min-p come before the temperature")
            }
            Some(it) if (it.top_k > 0 || it.min_p > 0.0) && !server.obeys_top_k => {
                Some("the server has no `top_k` or `min_p`")
            }
            _ => None,
        };
        let (sampling, oracle) = (case.sampling(), Some(case.oracle()));
        planned.request = Request {
            sampling,
            oracle,
            unknown_sampler: unknown.map(str::to_owned),
            ..planned.request
        };
        let wants_prompt_logprobs = planned.wants_prompt_logprobs && sampling.is_none();
        self.planned.push(Planned {
            is_optional: false,
            wants_prompt_logprobs,
            most_alternatives: Some(5),
            ..planned
        });
        Ok(())
    }
}

impl Server<'_> {
    /// The nearest prompt to these ids that the server takes.
    pub(crate) fn case_of(&self, ids: Vec<TokenId>) -> Result<Case> {
        if self.plain().takes_ids {
            return Ok(Case { prompt_token_ids: Some(ids), ..Case::default() });
        }
        let text =
            Some(self.model.tokenizer.decode(&ids, true)?).filter(|it| !it.trim().is_empty());
        let use_chat_template = Some(self.completions.is_none());
        Ok(Case { prompt: text.or(Some("A".to_owned())), use_chat_template, ..Case::default() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_prompts_take_the_tokens_that_are_over_until_there_are_enough_of_them() {
        assert_eq!(short_counts(26, 64, 1000), [26, 64]);
        assert_eq!(short_counts(52, 128, 3 * (26 * 19 + 64 * 32)), [78, 192]);
        assert_eq!(short_counts(104, 256, 208 * 19 + 700 * 32), [208, 700]);
        assert_eq!(short_counts(4000, 9000, 900_000), MOST_SHORT);
    }
}
