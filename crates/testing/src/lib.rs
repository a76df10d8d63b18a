//! What the tests of several crates share.

pub mod files;

use std::fmt::Display;

use proptest::{
    prelude::*,
    sample::Index,
    test_runner::{Config, RngSeed},
};
use serde_json::{Value, json};

/// The same cases on every run.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn pointers(json: &Value, at: String, found: &mut Vec<String>) {
    match json {
        Value::Object(pairs) => {
            pairs.iter().for_each(|(key, item)| pointers(item, format!("{at}/{key}"), found))
        }
        Value::Array(items) => {
            (0..).zip(items).for_each(|(key, item)| pointers(item, format!("{at}/{key}"), found))
        }
        _ => {}
    }
    found.push(at);
}

/// `json` with one or two values, at any depth, replaced by edge cases of any type.
pub fn damaged(json: Value) -> impl Strategy<Value = Value> {
    let edges = json!([
        null, true, false, 0, 1, 2, 3, 7, 4096, -1, u64::MAX, 0.5, 1e-300, 1e300, "", "x", "yarn",
        [], [0], [1, 1], {}, {"a": 1}
    ]);
    let edge = prop::sample::select(edges.as_array().unwrap().clone());
    prop::collection::vec((any::<Index>(), edge), 1..3).prop_map(move |changes| {
        let mut json = json.clone();
        for (place, value) in changes {
            let mut found = Vec::new();
            pointers(&json, String::new(), &mut found);
            *json.pointer_mut(place.get::<String>(&found)).unwrap() = value;
        }
        json
    })
}

/// Asserts that `result` is an error whose message, with its causes, has all these words.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl Display>, words: &[&str]) {
    let Err(error) = result else { panic!("accepted, but expected a refusal with {words:?}") };
    let message = format!("{error:#}");
    for word in words {
        assert!(message.contains(word), "expected {words:?}, but {word:?} is not in: {message}");
    }
}
