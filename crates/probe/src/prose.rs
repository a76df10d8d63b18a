//! The text of prompts: seeded sentences that mean nothing, and passages that were written for this.
//! Neither has anybody's data in it.

use tpgate_numerics::seeded::SplitMix64;

const KINDS: &str = "quiet heavy yellow narrow clever ancient broken gentle hollow modern frozen \
    wooden distant crowded silver patient careful rusty bright sleepy northern tiny famous empty";
const THINGS: &str = "baker pilot river garden engine letter window doctor market island teacher \
    bridge camera forest ladder museum sailor tunnel village wallet farmer kettle harbour pencil \
    orchard painter station blanket valley lantern printer meadow nurse castle bicycle library";
const DEEDS: &str = "found painted carried measured watched repaired followed borrowed opened \
    described counted ordered visited cleaned sold hid weighed drew lost guarded";
const PLACES: &str = "near behind under beside inside without after before above opposite";
/// One sentence in this many repeats an earlier one. The model can predict that only from its
/// cache, so a wrong cache or a wrong rope shows there.
const REPEAT: usize = 5;

const PASSAGES: &str = include_str!("passages.txt");

/// Some words of ordinary text, from a place in it that is given as a fraction of the whole.
///
/// A model's heads have more to attend to in it than in random words, so a fault in one of them
/// shows in a quarter of the tokens.
pub fn ordinary_text(place: f64, words: usize) -> String {
    let all = Vec::from_iter(PASSAGES.split_inclusive([' ', '\n']));
    let first = (place.fract() * all.len() as f64) as usize;
    all.iter().cycle().skip(first).take(words).copied().collect()
}

pub struct Prose(pub SplitMix64);

impl Prose {
    fn below(&mut self, count: usize) -> usize {
        (self.0.bits() % count as u64) as usize
    }

    fn word(&mut self, of: &'static str) -> &'static str {
        let words = Vec::from_iter(of.split_whitespace());
        words[self.below(words.len())]
    }

    pub fn sentence(&mut self) -> String {
        let [a, b, deed, c, d, place, e] =
            [KINDS, THINGS, DEEDS, KINDS, THINGS, PLACES, THINGS].map(|it| self.word(it));
        let (number, count) = (self.below(10_000), 2 + self.below(97));
        format!("{number}: the {a} {b} {deed} {count} {c} {d}s {place} the {e}.")
    }

    /// Any tokenizer makes at least this many tokens of it.
    pub fn passage(&mut self, tokens: usize) -> String {
        let mut all = Vec::<String>::new();
        for at in 1..=tokens.div_ceil(10) {
            let next =
                if at % REPEAT == 0 { all[self.below(at - 1)].clone() } else { self.sentence() };
            all.push(next);
        }
        all.join(" ")
    }
}
