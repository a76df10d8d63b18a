//! Reads a reply, whole or streamed, from either endpoint and in either form of logprobs.

use serde_json::Value;
use tpgate_base::ids::TokenId;
use tpgate_evidence::{
    Real,
    probe::{Answer, Logprobs},
};

use crate::{
    Client, Model,
    client::{Failure, error_words, quote},
    dialect::Planned,
};

pub struct Reader<'a> {
    pub model: &'a Model<'a>,
    pub client: &'a Client,
    pub planned: &'a Planned,
    /// How many alternatives were asked for.
    pub alternatives: usize,
    /// Whether the reply was asked to begin with the prompt.
    pub is_echoed: bool,
}

/// What a reply's chunks add up to. A reply that is not streamed is one chunk.
#[derive(Default)]
struct Gathered {
    answer: Answer,
    ids: Option<Vec<TokenId>>,
    /// Each token that has logprobs, if it is known which it is.
    listed: Vec<(Option<TokenId>, Logprobs)>,
    completion_tokens: Option<usize>,
    is_finished: bool,
    /// Whether a parser has taken thinking or tool calls out of the text.
    is_parsed: bool,
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn count(value: &Value) -> Option<usize> {
    value.as_u64().map(|it| it as usize)
}

/// JSON has no NaN, so a server writes null for it.
fn logprob(value: &Value) -> Real {
    Real(value.as_f64().map_or(f32::NAN, |it| it as f32))
}

impl Reader<'_> {
    fn malformed(&self, what: &str, text: &str) -> Failure {
        Failure::NotTheProtocol(format!(
            "{what}, and begins {}",
            quote(&self.client.without_key(text))
        ))
    }

    pub fn read(&self, text: &str) -> Result<Answer, Failure> {
        let events =
            Vec::from_iter(text.lines().filter_map(|it| it.strip_prefix("data:")).map(str::trim));
        let is_stream = self.planned.is_streamed && !text.trim_start().starts_with('{');
        let mut all = Gathered::default();
        for chunk in if is_stream { events } else { vec![text] } {
            if is_stream && chunk == "[DONE]" {
                break;
            }
            let json: Value = serde_json::from_str(chunk).map_err(|_| match is_stream {
                true => Failure::Broken("the stream was cut short, inside an event".to_owned()),
                false => self.malformed("it is not JSON", chunk),
            })?;
            if !json["error"].is_null() {
                let words = error_words(&self.client.without_key(chunk));
                return Err(Failure::Broken(format!("the server reported an error: {words}")));
            }
            if !is_stream && !json["choices"][0].is_object() {
                return Err(self.malformed("it has no `choices`", chunk));
            }
            self.gather(&json, &mut all)?;
        }
        if is_stream && !all.is_finished {
            return Err(Failure::Broken(
                "the stream was cut short, before any `finish_reason`".to_owned(),
            ));
        }
        self.finish(all)
    }

    fn id(&self, value: &Value) -> Result<TokenId, Failure> {
        let id = count(value).filter(|it| *it < self.model.pieces.len());
        id.map(|it| TokenId(it as u32)).ok_or_else(|| {
            let id = quote(&self.client.without_key(&value.to_string()));
            Failure::Broken(format!("the server gave the token id {id}, which the checkpoint does not have; is --model the right one?"))
        })
    }

    fn ids(&self, value: &Value) -> Result<Option<Vec<TokenId>>, Failure> {
        // A list for each prompt of the request may stand in place of the one list.
        let value = if value[0].is_array() { &value[0] } else { value };
        value.as_array().map(|it| it.iter().map(|it| self.id(it)).collect()).transpose()
    }

    /// The token that a server names by an id, by `token_id:7` or by its text.
    fn token(&self, id: &Value, text: Option<&str>) -> Result<Option<TokenId>, Failure> {
        let in_text = text.and_then(|it| it.strip_prefix("token_id:")?.parse::<u64>().ok());
        match id.as_u64().or(in_text) {
            Some(id) => self.id(&id.into()).map(Some),
            None => Ok(text.and_then(|it| self.model.id_of(it))),
        }
    }

    /// Keeps the largest of the alternatives, or else the token's own logprob.
    fn logprobs(
        &self,
        own: (Option<TokenId>, Real),
        mut others: Vec<(Option<TokenId>, Real)>,
    ) -> Logprobs {
        others.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        // Some servers list the chosen token as well, or even that alone.
        let is_alone = others.len() <= 1 && self.alternatives != 1;
        let is_extra = others.len() > 1
            && others.len() != self.alternatives
            && others[others.len() - 1].0 == own.0;
        others.truncate(self.alternatives.min(others.len() - usize::from(is_extra)));
        let are_largest = !is_alone && !others.is_empty() && others.iter().all(|it| it.0.is_some());
        let all = if others.is_empty() { vec![own] } else { others };
        Logprobs {
            of: all.into_iter().filter_map(|(id, it)| Some((id?, it))).collect(),
            are_largest,
        }
    }

    fn gather(&self, json: &Value, all: &mut Gathered) -> Result<(), Failure> {
        let (choice, usage, answer) = (&json["choices"][0], &json["usage"], &mut all.answer);
        answer.prompt_tokens =
            count(&usage["prompt_tokens"]).filter(|it| *it > 0).or(answer.prompt_tokens);
        all.completion_tokens = count(&usage["completion_tokens"]).or(all.completion_tokens);
        let cached =
            [&usage["prompt_tokens_details"]["cached_tokens"], &json["timings"]["cache_n"]];
        answer.cached_tokens = cached.into_iter().find_map(count).or(answer.cached_tokens);
        answer.fingerprint = json["system_fingerprint"].as_str().map(str::to_owned);
        let given = self.ids(&choice["prompt_token_ids"])?.or(self.ids(&json["prompt_token_ids"])?);
        answer.prompt_ids = answer.prompt_ids.take().or(given);
        if let Some(ids) = self.ids(&choice["token_ids"])? {
            all.ids.get_or_insert_default().extend(ids);
        }
        let message =
            if choice["delta"].is_object() { &choice["delta"] } else { &choice["message"] };
        answer.text += choice["text"].as_str().or(message["content"].as_str()).unwrap_or_default();
        let has = |key: &str| {
            message[key].as_str().is_some_and(|it| !it.is_empty())
                || !items(&message[key]).is_empty()
        };
        all.is_parsed |= ["reasoning", "reasoning_content", "tool_calls"].into_iter().any(has);
        match choice["finish_reason"].as_str() {
            Some(why @ ("abort" | "error")) => {
                return Err(Failure::Broken(format!(
                    "the server gave up, with the `finish_reason` \"{why}\""
                )));
            }
            why => all.is_finished |= why.is_some(),
        }

        let given = &choice["logprobs"];
        let entry = |it: &Value| {
            Ok((self.token(&it["id"], it["token"].as_str())?, logprob(&it["logprob"])))
        };
        for it in items(&given["content"]) {
            let (own, others) = (
                entry(it)?,
                items(&it["top_logprobs"]).iter().map(entry).collect::<Result<_, _>>()?,
            );
            all.listed.push((own.0, self.logprobs(own, others)));
        }
        for (at, text) in items(&given["tokens"]).iter().enumerate() {
            let own =
                (self.token(&Value::Null, text.as_str())?, logprob(&given["token_logprobs"][at]));
            let pair = |(text, it): (&String, &Value)| {
                Ok((self.token(&Value::Null, Some(text))?, logprob(it)))
            };
            let others = given["top_logprobs"][at].as_object().into_iter().flatten().map(pair);
            all.listed.push((own.0, self.logprobs(own, others.collect::<Result<_, _>>()?)));
        }
        Ok(())
    }

    fn finish(&self, all: Gathered) -> Result<Answer, Failure> {
        let Gathered { mut answer, ids, mut listed, completion_tokens, is_parsed, .. } = all;
        let request = &self.planned.request;
        let prompt = answer.prompt_tokens.unwrap_or(request.prompt.len());
        if self.is_echoed && listed.len() >= prompt.saturating_add(completion_tokens.unwrap_or(1)) {
            answer.prompt_logprobs = listed.drain(..prompt).skip(1).map(|it| it.1).collect();
            let echo = self.model.tokenizer.decode(&request.prompt, true).unwrap_or_default();
            answer.text = answer.text.strip_prefix(&echo).unwrap_or(&answer.text).to_owned();
        }
        let stated = ids.as_ref().map(Vec::len).or(completion_tokens);
        if stated.unwrap_or(0).max(listed.len()) > request.max_tokens {
            return Err(Failure::Broken(format!(
                "the server generated more than the {} tokens that it was asked for",
                request.max_tokens
            )));
        }
        let is_complete = stated.is_none_or(|it| it == listed.len());
        answer.tokens = match ids {
            Some(ids) => ids,
            None if listed.is_empty() && !is_parsed => self.split_text(&mut answer),
            None => listed.iter().map_while(|it| it.0).collect(),
        };
        if !is_complete && !listed.is_empty() {
            // A server may leave out a token that is only a part of a character, or the last one.
            let fits = |end: &usize| {
                let text =
                    self.model.tokenizer.decode(&answer.tokens[..*end], true).unwrap_or_default();
                listed[end - 1].0 == Some(answer.tokens[end - 1])
                    && answer.text.trim_start().starts_with(text.trim())
            };
            let known = (1..=listed.len().min(answer.tokens.len())).take_while(fits).count();
            answer.tokens.truncate(known);
        }
        answer.logprobs = listed.into_iter().take(answer.tokens.len()).map(|it| it.1).collect();
        answer.is_whole = answer.other_splits.is_empty() && stated == Some(answer.tokens.len());
        answer.text = self.client.without_key(&answer.text);
        Ok(answer)
    }

    /// The tokens of an answer of which only the text is known, as far as each is whole characters.
    fn split_text(&self, answer: &mut Answer) -> Vec<TokenId> {
        let (mut rest, mut tokens) = (answer.text.as_str(), Vec::new());
        let all = self.model.tokenizer.encode(rest, false).unwrap_or_default();
        for id in all.into_iter().take(self.planned.request.max_tokens) {
            let piece =
                self.model.pieces.get(id.index()).filter(|it| self.model.id_of(it) == Some(id));
            let Some(after) = piece.and_then(|it| rest.strip_prefix(it)) else { break };
            // A chat's answer may have lost the white space that it began with.
            let spaces: &[&str] = if tokens.is_empty() { &["", " ", "\n\n", "\n"] } else { &[""] };
            let starts =
                |space: &&str| Vec::from_iter(self.model.starts_of(&format!("{space}{rest}")));
            let others =
                spaces.iter().flat_map(starts).chain(self.model.unprinted().iter().copied());
            answer.other_splits.push(others.filter(|it| *it != id).collect());
            tokens.push(id);
            rest = after;
        }
        tokens
    }
}
