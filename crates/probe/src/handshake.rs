//! Finds out what a server offers, with a few requests of a few tokens.

use std::collections::BTreeMap;

use anyhow::Result;
use tpgate_base::{digest::Digest, text::shorten};
use tpgate_evidence::probe::{Answer, Request};
use tpgate_manifest::Case;
use tpgate_numerics::Sampling;
use ureq::http::StatusCode;

use crate::{
    Client, Model, Served,
    client::Failure,
    dialect::{Dialect, EXTENSIONS, Planned},
    reply::Reader,
};

/// The numbers of alternatives that are asked for, until a server accepts one.
const ALTERNATIVES: [usize; 5] = [20, 10, 5, 1, 0];

pub struct Server<'a> {
    pub(crate) client: Client,
    pub(crate) served: Served,
    pub(crate) model: &'a Model<'a>,
    /// It has at least one of the two.
    pub(crate) completions: Option<Dialect>,
    pub(crate) chat: Option<Dialect>,
    /// Whether `top_k`, which is not OpenAI's, has any effect.
    pub(crate) obeys_top_k: bool,
}

/// Whether the server has turned a request down for what it asked, and would take another.
pub fn is_turned_down(failure: &Failure) -> bool {
    const OTHERS: [StatusCode; 3] =
        [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN, StatusCode::TOO_MANY_REQUESTS];
    matches!(failure, Failure::Refused(status, _) if !OTHERS.contains(status))
}

impl<'a> Server<'a> {
    pub fn meet(client: Client, served: Served, model: &'a Model<'a>) -> Result<Self> {
        let mut server =
            Self { client, served, model, completions: None, chat: None, obeys_top_k: false };
        let (mut refused, mut found) = (None, [None, None]);
        for is_chat in [false, true].into_iter().filter(|it| !it || model.tokenizer.can_chat()) {
            let planned = server.greeting(is_chat)?;
            match server.ask(&Dialect::default(), &planned, "") {
                Ok(_) => found[usize::from(is_chat)] = Some(server.dialect(planned)?),
                // Any other error is no sign that the server has only the other endpoint.
                Err(failure @ Failure::Refused(status, _))
                    if is_turned_down(&failure)
                        && (status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED) =>
                {
                    refused.get_or_insert(failure);
                }
                Err(failure) => return Err(server.client.refusal(&failure)),
            }
        }
        if let (Some(failure), [None, None]) = (refused, &found) {
            return Err(server.client.refusal(&failure));
        }
        [server.completions, server.chat] = found;
        server.obeys_top_k = server.tries_top_k()?;
        Ok(server)
    }

    fn greeting(&self, is_chat: bool) -> Result<Planned> {
        let prompt = Some("Count to nine: one, two,".to_owned());
        let case = Case { prompt, use_chat_template: Some(is_chat), ..Case::default() };
        let request =
            Request { prompt: self.model.prompt(&case)?, max_tokens: 1, ..Request::default() };
        Ok(Planned { request, case, ..Planned::default() })
    }

    pub(crate) fn ask(
        &self,
        dialect: &Dialect,
        planned: &Planned,
        salt: &str,
    ) -> Result<Answer, Failure> {
        let body = dialect.body(planned, &self.served.name, self.model.pieces.len(), salt);
        let path = if planned.is_chat() { "chat/completions" } else { "completions" };
        let text = self.client.post(
            path,
            &body,
            planned.request.prompt.len() + planned.request.max_tokens,
        )?;
        let alternatives = dialect.alternatives_for(planned).unwrap_or(0);
        let is_echoed = body["echo"] == true;
        Reader { model: self.model, client: &self.client, planned, alternatives, is_echoed }
            .read(&text)
    }

    /// The answer, or `None` if the server does not accept the request.
    fn offer(&self, dialect: &Dialect, planned: &Planned) -> Result<Option<Answer>> {
        match self.ask(dialect, planned, &crate::random()?.to_string()) {
            Err(failure) if is_turned_down(&failure) => Ok(None),
            other => other.map(Some).map_err(|it| self.client.refusal(&it)),
        }
    }

    fn dialect(&self, mut planned: Planned) -> Result<Dialect> {
        let mut own = Dialect { extensions: EXTENSIONS.to_vec(), ..Dialect::default() };
        if self.offer(&own, &planned)?.is_none() {
            own.extensions.clear();
            for key in EXTENSIONS {
                let alone = Dialect { extensions: vec![key], ..Dialect::default() };
                own.extensions.extend(self.offer(&alone, &planned)?.map(|_| key));
            }
        }
        for count in ALTERNATIVES {
            let asking = Dialect { alternatives: Some(count), ..own.clone() };
            let Some(answer) = self.offer(&asking, &planned)? else { continue };
            // A server may give fewer than it is asked for, or none.
            own.alternatives = answer
                .logprobs
                .first()
                .map(|it| if count > 1 && it.of.len() <= 1 { 1 } else { count });
            break;
        }
        own.gives_ids = self.offer(&own, &planned)?.is_some_and(|it| it.prompt_ids.is_some());
        if !planned.is_chat() {
            let as_ids =
                Case { prompt_token_ids: Some(planned.request.prompt.clone()), ..Case::default() };
            own.takes_ids =
                self.offer(&own, &Planned { case: as_ids, ..planned.clone() })?.is_some();
            planned.wants_prompt_logprobs = true;
            let echoing =
                Dialect { has_prompt_logprobs: own.alternatives.is_some(), ..own.clone() };
            // Servers echo a prompt in several ways, and one that is not understood is done without.
            let echoed = self.offer(&echoing, &planned).ok().flatten();
            own.has_prompt_logprobs = echoed.is_some_and(|it| !it.prompt_logprobs.is_empty());
        }
        Ok(own)
    }

    /// At a high temperature, only a filter makes two answers the same.
    fn tries_top_k(&self) -> Result<bool> {
        let mut planned = self.greeting(self.completions.is_none())?;
        planned.request.sampling =
            Some(Sampling { temperature: 2.0, top_k: 1, top_p: 1.0, min_p: 0.0 });
        planned.request.max_tokens = 3;
        let text = || Ok::<_, anyhow::Error>(self.offer(self.plain(), &planned)?.map(|it| it.text));
        Ok(self.plain().extensions.contains(&"top_k")
            && text()?.zip(text()?).is_some_and(|(a, b)| a == b))
    }

    /// The endpoint that prompts without a template go to.
    pub(crate) fn plain(&self) -> &Dialect {
        self.completions.as_ref().or(self.chat.as_ref()).expect("a server has an endpoint")
    }

    /// What would show that it, or the checkpoint, is another than on an earlier day.
    pub fn facts(&self) -> Result<BTreeMap<String, String>> {
        let (planned, dialect) =
            (self.greeting(self.chat.is_some())?, self.chat.as_ref().unwrap_or(self.plain()));
        let (own, answer) =
            (&planned.request.prompt, self.offer(dialect, &planned)?.unwrap_or_default());
        let count = answer.prompt_ids.as_ref().map(Vec::len).or(answer.prompt_tokens);
        let template = count.filter(|_| planned.is_chat()).map(|count| match &answer.prompt_ids {
            Some(ids) if ids != own => format!(
                "another, whose ids for one chat have the digest {}",
                Digest::of_tokens(ids)
            ),
            None if count != own.len() => {
                format!("another, which gives one chat {count} tokens and not {}", own.len())
            }
            _ => "the checkpoint's".to_owned(),
        });
        let config = &self.model.checkpoint.config;
        let facts = [
            ("chat template", template),
            (
                "the checkpoint's chat template",
                self.model.tokenizer.template_digest().map(String::from),
            ),
            ("the checkpoint's config", Some(Digest::of(config.as_bytes()).into())),
            (
                "system_fingerprint",
                answer.fingerprint.map(|it| shorten(&self.client.without_key(&it), 200)),
            ),
            ("context", self.served.context.map(|it| it.to_string())),
            ("offered", Some(self.offered())),
        ];
        Ok(facts.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect())
    }

    pub fn served_model(&self) -> String {
        self.client.without_key(&self.served.name)
    }

    pub fn offered(&self) -> String {
        let own = self.plain();
        let ids = if own.gives_ids { "the prompt's ids" } else { "no prompt ids" };
        let of = if own.has_prompt_logprobs {
            "prompt and generated tokens"
        } else {
            "generated tokens"
        };
        let logprobs = match own.alternatives {
            None => "no logprobs".to_owned(),
            Some(0 | 1) => format!("one logprob for each of the {of}"),
            Some(count) => format!("{count} logprobs for each of the {of}"),
        };
        let only = match (&self.completions, &self.chat) {
            (None, _) => ", in chats only",
            (_, None) => ", in completions only",
            _ => "",
        };
        format!("{ids} and {logprobs}{only}")
    }
}
