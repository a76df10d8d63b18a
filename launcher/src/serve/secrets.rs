//! Finds the secrets in a server's command, so that neither they nor their echoes are stored.

use std::{env, ops::Range, sync::LazyLock};

use regex::Regex;
use tpgate_base::host;

const HIDDEN: &str = "[hidden]";
/// A shorter secret is hidden in the command, but would also match ordinary text in a log.
const SHORTEST: usize = 4;
const SHORTEST_IN_ENVIRONMENT: usize = 8;
/// A shell word, with its quotes.
const VALUE: &str = r#"(?:'[^']*'|"[^"]*"|[^\s;&|<>'"-][^\s;&|<>'"]*)"#;
const NAME: &str = r"[\w.-]*(?:keys?|token|secret[\w-]*|pass|passw(?:or)?d|auth|authorization|credentials?|cookie)";

fn pattern(text: &str) -> Regex {
    Regex::new(&text.replace("NAME", NAME).replace("VALUE", VALUE)).expect("a fixed pattern")
}

/// The first group of each has one secret or several.
static SECRETS: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    [
        r"(?i)(?:^|\s)--?NAME((?:(?:\s|\\\n)+VALUE)+)",
        r#"(?i)NAME\\?["']?\s*[=:]\s*\\?((?:(?:bearer|basic)\s+)?(?:VALUE|-\S+))"#,
        r"(?i)bearer\s+(VALUE)",
        r"://([^/\s@]+)@",
        r"\b((?:hf_|sk-)[\w-]{16,})",
    ]
    .map(pattern)
});
static WORD: LazyLock<Regex> = LazyLock::new(|| pattern(r"VALUE|-\S+"));
static ASSIGNMENT: LazyLock<Regex> =
    LazyLock::new(|| pattern(r#"(?:^|[\s;&("'])([A-Z_][A-Z0-9_]*)=(VALUE)"#));
static OWN_KEY: LazyLock<Regex> = LazyLock::new(|| pattern(r"--api[-_]key[=\s]+(VALUE)"));

/// What the shell makes of a word that is plain, quoted or one variable.
fn expanded(word: &str) -> String {
    let bare = word.trim_matches(['\'', '"', '\\']);
    let name = bare.strip_prefix('$').filter(|_| !word.starts_with('\''));
    name.and_then(|it| env::var(it.trim_matches(['{', '}'])).ok()).unwrap_or(bare.to_owned())
}

#[derive(Clone)]
pub struct Secrets {
    /// The command without them.
    pub shown: String,
    /// The key that the command's `--api-key` gives the server.
    pub api_key: Option<String>,
    /// The longest comes first, since another may be a part of it.
    values: Vec<String>,
}

impl Secrets {
    pub fn of(command: &str) -> Self {
        let found = SECRETS.iter().flat_map(|it| it.captures_iter(command));
        let found = Vec::from_iter(found.filter_map(|it| it.get(1)));
        let words = found.iter().flat_map(|it| WORD.find_iter(it.as_str()));
        let mut values = Vec::from_iter(words.map(|it| expanded(it.as_str())));
        let variables = env::vars_os().filter_map(|it| {
            it.0.to_str().zip(it.1.to_str()).map(|(a, b)| (a.to_owned(), b.to_owned()))
        });
        let is_secret = |(name, value): &(String, String)| {
            host::is_secret(name, value) && value.len() >= SHORTEST_IN_ENVIRONMENT
        };
        values.extend(variables.filter(is_secret).map(|it| it.1));
        values.retain(|it| it.len() >= SHORTEST);
        values.sort_by_key(|it| std::cmp::Reverse(it.len()));

        // As in a `reproduce:` line, the value of a variable that tpgate does not know is left out.
        let unknown =
            ASSIGNMENT.captures_iter(command).filter(|it| !host::may_be_shown(&it[1], &it[2]));
        let places = found.into_iter().chain(unknown.filter_map(|it| it.get(2)));
        let places = places.map(|it| it.end() - it.as_str().trim_start().len()..it.end());
        let api_key = OWN_KEY.captures(command).map(|it| expanded(&it[1]));
        let own = Self { shown: without(command, places.collect()), api_key, values };
        Self { shown: own.hide(&own.shown), ..own }
    }

    pub fn hide(&self, text: &str) -> String {
        self.values.iter().fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN))
    }
}

fn without(text: &str, mut places: Vec<Range<usize>>) -> String {
    places.sort_by_key(|it| it.start);
    let (mut shown, mut end) = (String::new(), 0);
    for place in places {
        if place.start >= end {
            shown.extend([&text[end..place.start], HIDDEN]);
        }
        end = end.max(place.end);
    }
    shown + &text[end..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_in_the_command_and_in_the_log_however_it_is_given() {
        for command in [
            "vllm serve m --api-key s3cret --port {port}",
            "vllm serve m --api-key other 's3cret' --port {port}",
            "vllm serve m --api-key \\\n  s3cret",
            "vllm serve m --hf-token=s3cret",
            "HF_TOKEN=s3cret vllm serve m",
            "export AWS_SECRET_ACCESS_KEY=\"s3cret\"; vllm serve m",
            "docker run -e VLLM_API_KEY=s3cret image",
            "bash -c \"vllm serve m --api_key s3cret\"",
            "serve --extra '{\"password\": \"s3cret\"}'",
            "serve --header 'Authorization: Bearer s3cret'",
            "serve --from https://s3cret@example.org/m",
        ] {
            let secrets = Secrets::of(command);
            assert!(!secrets.shown.contains("s3cret"), "{}", secrets.shown);
            assert_eq!(secrets.hide("args: ['s3cret']"), "args: ['[hidden]']", "{command}");
        }
    }

    #[test]
    fn settings_stay_and_an_unknown_variable_loses_its_value() {
        let plain =
            "NCCL_ALGO=Ring vllm serve m --max-num-batched-tokens 512 --tokenizer t --port {port}";
        assert_eq!(Secrets::of(plain).shown, plain);
        let secrets = Secrets::of("MINE=abc serve --api-key 'a b' -x 1");
        assert_eq!(secrets.shown, "MINE=[hidden] serve --api-key [hidden] -x 1");
        assert_eq!(secrets.api_key.as_deref(), Some("a b"));
    }
}
