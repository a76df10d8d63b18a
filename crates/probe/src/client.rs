//! The requests to a server, each with a limit on its wait and on the size of its reply. The key
//! goes to that server alone, and is taken out of all that comes back.

use std::{
    env, fmt,
    io::Read,
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tpgate_base::text::{printable, shorten, suggest_name};
use tpgate_http::{origin, redirect, retry_after};
use ureq::{
    Agent, Body,
    http::{Response, StatusCode, Uri},
};

const KEY: &str = "TPGATE_API_KEY";
const MAX_REDIRECTS: usize = 5;
/// A reply may have this many bytes, beyond those for its tokens.
const REPLY_BYTES: usize = 4 << 20;
/// A list of models takes no computing, so a server that does not give it soon is not there.
const LIST_TIMEOUT: Duration = Duration::from_secs(20);
/// The keys under which servers give a model's longest sequence.
const CONTEXT_KEYS: [&str; 4] =
    ["/max_model_len", "/context_length", "/context_window", "/meta/n_ctx"];

pub struct Client {
    agent: Agent,
    /// The URL up to and including `/v1`.
    pub base: String,
    key: Option<String>,
    timeout: Duration,
}

/// The model that the server is asked for.
pub struct Served {
    pub name: String,
    /// The most tokens in one of its requests, if the server says.
    pub context: Option<usize>,
}

#[derive(Debug)]
pub enum Failure {
    /// The server answered with an error, and with these words.
    Refused(StatusCode, String),
    Hung(Duration),
    /// There was no connection, or it broke.
    Broken(String),
    NotTheProtocol(String),
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Refused(status, words) => write!(f, "the server answered {status}: {words}"),
            Self::Hung(wait) => write!(
                f,
                "the server gave no whole reply within {} s (--timeout)",
                wait.as_secs_f32()
            ),
            Self::Broken(why) => f.write_str(why),
            Self::NotTheProtocol(why) => {
                write!(f, "the reply is not of the OpenAI protocol: {why}")
            }
        }
    }
}

/// A server's own words, for a message.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", printable(&shorten(text.trim(), 300)))
}

/// The message in an error's JSON, or else all of its text.
pub fn error_words(text: &str) -> String {
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let places = ["/error/message", "/error", "/message", "/detail"];
    quote(places.into_iter().find_map(|at| json.pointer(at)?.as_str()).unwrap_or(text))
}

impl Client {
    pub fn new(url: &str, timeout: Duration) -> Result<Self> {
        // Such a URL is not repeated, since it may have a secret.
        ensure!(
            !url.contains(['@', '?']),
            "the URL has a user name or a query; put a key in {KEY}"
        );
        let whole = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let root = ["/", "/completions", "/chat", "/v1"]
            .iter()
            .fold(whole.trim(), |it, end| it.trim_end_matches(end));
        let parsed =
            root.parse::<Uri>().ok().filter(|it| matches!(it.scheme_str(), Some("http" | "https")));
        let host = parsed.as_ref().and_then(Uri::host).filter(|it| !it.is_empty());
        let host = host.with_context(|| {
            format!("{url:?} is not a server's URL; write it as http://127.0.0.1:8000")
        })?;
        let key = env::var(KEY).ok().map(|it| it.trim().to_owned()).filter(|it| !it.is_empty());
        ensure!(
            key.iter().all(|it| it.bytes().all(|it| it.is_ascii_graphic())),
            "{KEY} has a space or a character that no key has; set it to the key alone"
        );
        // A server may close an idle connection just as it is used, which would look like a fault.
        let mut config = tpgate_http::agent().max_redirects(0).max_idle_connections(0);
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        if host == "localhost" || address.is_ok_and(|it| it.is_loopback() || it.is_unspecified()) {
            config = config.proxy(None);
        }
        Ok(Self { agent: config.build().new_agent(), base: format!("{root}/v1"), key, timeout })
    }

    /// Servers quote a key in their errors, so it is removed from whatever is shown or stored.
    pub fn without_key(&self, text: &str) -> String {
        let Some(key) = &self.key else { return text.to_owned() };
        let escaped = Value::from(&**key).to_string();
        let escaped = &escaped[1..escaped.len() - 1];
        [key, escaped, &escaped.replace('/', "\\/")]
            .iter()
            .fold(text.to_owned(), |it, form| it.replace(form, "[key]"))
    }

    fn call(
        &self,
        url: &Uri,
        body: Option<&str>,
        wait: Duration,
    ) -> Result<Response<Body>, ureq::Error> {
        let mut request = ureq::http::Request::builder().uri(url);
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let Some(body) = body else {
            let get = self.agent.configure_request(request.body(())?);
            return self.agent.run(get.timeout_global(Some(wait)).build());
        };
        let post = request.method("POST").header("content-type", "application/json").body(body)?;
        self.agent.run(self.agent.configure_request(post).timeout_global(Some(wait)).build())
    }

    /// Returns the text of a good reply, which may have `more_bytes` beyond the usual limit.
    fn exchange(
        &self,
        path: &str,
        body: Option<&str>,
        more_bytes: usize,
        wait: Duration,
    ) -> Result<String, Failure> {
        let broken = |what: &str, error: ureq::Error| match error {
            ureq::Error::Timeout(ureq::Timeout::Global) => Failure::Hung(wait),
            error => {
                Failure::Broken(format!("{what}: {}", quote(&self.without_key(&error.to_string()))))
            }
        };
        let mut url: Uri = format!("{}/{path}", self.base)
            .parse()
            .map_err(|it| Failure::Broken(format!("{it}")))?;
        let (began, mut redirects, mut backoff) = (Instant::now(), 0, Duration::from_millis(250));
        loop {
            let response =
                self.call(&url, body, wait).map_err(|it| broken("no server answered", it))?;
            if let Some(to) = redirect(&url, &response) {
                redirects += 1;
                if origin(&to) != origin(&url) || redirects > MAX_REDIRECTS {
                    let to = quote(&self.without_key(&to.to_string()));
                    return Err(Failure::Broken(format!(
                        "the server redirects to {to}, which is not followed; probe that URL if it is the right one"
                    )));
                }
                url = to;
                continue;
            }
            let (status, asked) = (response.status(), retry_after(&response));
            let is_busy = status == StatusCode::TOO_MANY_REQUESTS
                || status == StatusCode::SERVICE_UNAVAILABLE && asked.is_some();
            let pause = asked.unwrap_or_default().max(backoff);
            if is_busy && began.elapsed().saturating_add(pause) <= self.timeout {
                tracing::info!("the server is busy, so a request waits for {pause:?}");
                thread::sleep(pause);
                backoff = Duration::from_secs(8).min(2 * backoff);
                continue;
            }
            let (limit, mut bytes) = (REPLY_BYTES + more_bytes, Vec::new());
            let read =
                response.into_body().into_reader().take(limit as u64 + 1).read_to_end(&mut bytes);
            read.map_err(|it| broken("the reply was cut short", it.into()))?;
            let text = String::from_utf8_lossy(&bytes);
            return match status.is_success() {
                false => Err(Failure::Refused(status, error_words(&self.without_key(&text)))),
                true if bytes.len() > limit => {
                    Err(Failure::NotTheProtocol(format!("it has more than {limit} bytes")))
                }
                true => Ok(text.into_owned()),
            };
        }
    }

    /// `tokens` is how many the request sends and asks for.
    pub fn post(&self, path: &str, body: &Value, tokens: usize) -> Result<String, Failure> {
        const BYTES_PER_TOKEN: usize = 16 << 10;
        self.exchange(path, Some(&body.to_string()), tokens * BYTES_PER_TOKEN, self.timeout)
    }

    /// The error for a failure that keeps a probe from starting.
    pub fn refusal(&self, failure: &Failure) -> anyhow::Error {
        let advice = match failure {
            Failure::Refused(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => match self.key
            {
                Some(_) => format!("; the key in {KEY} is wrong"),
                None => format!("; put its key in {KEY}"),
            },
            Failure::Refused(..) => String::new(),
            _ => "; check the URL, and that the server has started".to_owned(),
        };
        anyhow::anyhow!("{}: {failure}{advice}", printable(&self.base))
    }

    /// The model that is `wanted`, or else the only one that the server has.
    pub fn find_model(&self, wanted: Option<&str>) -> Result<Served> {
        let listed =
            self.exchange("models", None, 0, self.timeout.min(LIST_TIMEOUT)).and_then(|text| {
                let json: Value = serde_json::from_str(&text).unwrap_or_default();
                let words = || {
                    format!(
                        "it is no list of models, and begins {}",
                        quote(&self.without_key(&text))
                    )
                };
                json["data"].as_array().cloned().ok_or_else(|| Failure::NotTheProtocol(words()))
            });
        let models = match (listed, wanted) {
            (Ok(models), _) => models,
            (Err(Failure::Refused(StatusCode::NOT_FOUND, _)), Some(name)) => {
                return Ok(Served { name: name.to_owned(), context: None });
            }
            (Err(Failure::Refused(StatusCode::NOT_FOUND, _)), None) => bail!(
                "{}: there is no list of models, so this is not the OpenAI protocol; check the URL, or pass --served-model",
                printable(&self.base)
            ),
            (Err(failure), _) => return Err(self.refusal(&failure)),
        };
        let named = Vec::from_iter(models.iter().filter_map(|it| Some((it["id"].as_str()?, it))));
        let advice =
            |name: &str| self.without_key(&suggest_name(name, named.iter().map(|it| it.0)));
        let (name, model) = match (wanted, &named[..]) {
            (_, []) => bail!(
                "{}: the server lists no model; wait until it has loaded one",
                printable(&self.base)
            ),
            (None, [only]) => only,
            (None, _) => {
                bail!("the server has several models, so pass --served-model; {}", advice(""))
            }
            (Some(name), _) => named.iter().find(|it| it.0 == name).with_context(|| {
                format!("--served-model {name:?} is not one of the server's; {}", advice(name))
            })?,
        };
        let context =
            CONTEXT_KEYS.iter().find_map(|at| model.pointer(at)?.as_u64()).filter(|it| *it > 0);
        Ok(Served { name: (*name).to_owned(), context: context.map(|it| it as usize) })
    }
}
