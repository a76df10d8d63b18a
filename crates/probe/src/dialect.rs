//! What one of a server's two endpoints accepts, and the body of a request to it.

use serde_json::{Value, json};
use tpgate_evidence::probe::Request;
use tpgate_manifest::Case;

/// The fields beyond OpenAI's that are sent wherever a server accepts them. They ask for ids, keep
/// earlier requests' caches out, and replace a server's own defaults for sampling.
pub const EXTENSIONS: [&str; 8] = [
    "return_token_ids",
    "return_tokens_as_token_ids",
    "cache_salt",
    "cache_prompt",
    "top_k",
    "min_p",
    "repetition_penalty",
    "repeat_penalty",
];

#[derive(Clone, Default)]
pub struct Dialect {
    pub extensions: Vec<&'static str>,
    /// How many of the likeliest tokens it gives the logprobs of. With 0 it gives that of the
    /// chosen token alone.
    pub alternatives: Option<usize>,
    pub takes_ids: bool,
    pub gives_ids: bool,
    pub has_prompt_logprobs: bool,
}

/// A request, and how it is to be sent.
#[derive(Clone, Default)]
pub struct Planned {
    pub request: Request,
    /// Its prompt, as messages, text or ids.
    pub case: Case,
    pub is_streamed: bool,
    pub wants_prompt_logprobs: bool,
    /// The most alternatives that are worth their size.
    pub most_alternatives: Option<usize>,
    /// Those that have this share the server's prefix cache, and are sent one after the other.
    pub shares_cache: bool,
    pub tool_choice: Option<&'static str>,
    /// Whether it is ours and not a manifest's, so that a server may refuse it.
    pub is_optional: bool,
}

impl Planned {
    pub fn is_chat(&self) -> bool {
        self.case.uses_template()
    }
}

impl Dialect {
    pub fn alternatives_for(&self, planned: &Planned) -> Option<usize> {
        self.alternatives.map(|it| it.min(planned.most_alternatives.unwrap_or(it)))
    }

    /// `salt` is the same only for requests that may share the cache.
    pub fn body(&self, planned: &Planned, model: &str, vocabulary: usize, salt: &str) -> Value {
        let (Planned { request, case, .. }, mut body) = (planned, json!({"model": model}));
        let sampling = request.sampling;
        let mut set = |key: &str, value: Value| body[key] = value;
        // An f32 is written with its own few digits, and not with those of the nearest f64.
        let number = |value: f32| value.to_string().parse::<Value>().unwrap_or_default();
        set("max_tokens", request.max_tokens.into());
        set("temperature", number(sampling.map_or(0.0, |it| it.temperature)));
        set("top_p", number(sampling.map_or(1.0, |it| it.top_p)));
        set("presence_penalty", 0.into());
        set("frequency_penalty", 0.into());
        if planned.is_streamed {
            set("stream", true.into());
            set("stream_options", json!({"include_usage": true}));
        }
        if planned.is_chat() {
            set("messages", case.conversation().into());
            case.tools.iter().for_each(|it| set("tools", json!(it)));
            planned.tool_choice.iter().for_each(|it| set("tool_choice", json!(it)));
            case.enable_thinking
                .iter()
                .for_each(|it| set("chat_template_kwargs", json!({"enable_thinking": it})));
        } else {
            set(
                "prompt",
                case.prompt_token_ids.as_ref().map_or_else(|| case.text().into(), |it| json!(it)),
            );
        }
        match self.alternatives_for(planned) {
            Some(count) if planned.is_chat() => {
                set("logprobs", true.into());
                set("top_logprobs", count.into());
            }
            Some(count) => set("logprobs", count.into()),
            None => {}
        }
        if planned.wants_prompt_logprobs && self.has_prompt_logprobs {
            set("echo", true.into());
        }
        for &key in &self.extensions {
            let value = match key {
                "cache_salt" => salt.into(),
                "cache_prompt" => planned.shares_cache.into(),
                // Servers differ in the number that turns this filter off.
                "top_k" => sampling
                    .map_or(1, |it| if it.top_k == 0 { vocabulary } else { it.top_k })
                    .into(),
                "min_p" => number(sampling.map_or(0.0, |it| it.min_p)),
                "repetition_penalty" | "repeat_penalty" => {
                    number(case.repetition_penalty.unwrap_or(1.0))
                }
                _ => true.into(),
            };
            set(key, value);
        }
        body
    }
}
