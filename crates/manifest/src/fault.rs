//! The kinds of fault that can be injected, and the parser for `--inject`.

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use tpgate_base::{
    ids::{Layer, Op, Rank},
    text,
};

/// A kind of fault. `docs/faults.md` describes what each one does.
#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Kind {
    // Faults in a rank's partial.
    Drop,
    Scale,
    Nan,
    Ulp,
    Stale,
    SwapColumns,
    PermuteColumns,
    Cancel,
    DoubleBias,
    VocabEdge,
    DeviceError,
    // Faults inside an attention or DeltaNet block.
    SwapHeads,
    ZeroKv,
    ShortCache,
    RestartPositions,
    RopeBase,
    NormSpan,
    WrongWindow,
    NoSink,
    Overflow,
    StaleState,
    DropState,
    // Faults in a block of experts.
    Misroute,
    ScaleExpert,
    DoubleShared,
    DropToken,
    DoubleToken,
    // Faults that only expert parallelism can have.
    WrongOwner,
    CorruptDispatch,
    CorruptCombine,
    WrongRow,
    // Faults in the loaded weights.
    ZeroRow,
    FlipBit,
    WrongHeads,
    Slab,
    ShiftExperts,
    SplitBlock,
    IgnoreGIdx,
    FusedScale,
    // Faults in the input tokens or the sampled token.
    WrongPrompt,
    LongPrompt,
    ReplayChunk,
    Misfeed,
    WrongToken,
    // Faults in an all-reduce.
    ZeroBuffer,
    WrongElement,
    SwapResult,
    CancelResult,
    PartialSum,
    SkipCollective,
    WrongSize,
    // Faults in the rank's process, its reports or its checking of other ranks.
    BadReference,
    Silent,
    SharedGpu,
    Slow,
    Hang,
    Stop,
    Kill,
}

impl Kind {
    pub fn affects_weights(self) -> bool {
        use Kind::*;
        matches!(
            self,
            ZeroRow
                | FlipBit
                | WrongHeads
                | Slab
                | ShiftExperts
                | SplitBlock
                | IgnoreGIdx
                | FusedScale
        )
    }

    /// The operation that this kind of fault affects, or `None` if it is not tied to one.
    pub fn op(self) -> Option<Op> {
        use Kind::*;
        match self {
            SwapHeads | ZeroKv | ShortCache | RestartPositions | RopeBase | NormSpan | Overflow
            | WrongHeads | WrongWindow | NoSink => Some(Op::Attention),
            StaleState | DropState | Slab => Some(Op::Deltanet),
            Misroute | ScaleExpert | DoubleShared | DropToken | DoubleToken | WrongOwner
            | CorruptDispatch | CorruptCombine | WrongRow | ShiftExperts => Some(Op::Moe),
            VocabEdge | BadReference | WrongToken => Some(Op::Logits),
            ReplayChunk | Misfeed | WrongPrompt | LongPrompt | Silent | SharedGpu => {
                Some(Op::Embed)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Fault {
    /// The argument of `--inject`, as the user wrote it.
    pub spec: String,
    pub kind: Kind,
    /// The rank to inject the fault on, or `None` for every rank.
    pub rank: Option<Rank>,
    pub layer: Option<Layer>,
    pub op: Option<Op>,
    /// The expert whose output or weights are wrong. Without it, that is the first that the rank uses.
    pub expert: Option<usize>,
    /// The prefill chunk at which the fault starts.
    pub chunk: Option<usize>,
    /// The token position at which the fault starts. It cannot be given together with `chunk`.
    pub token: Option<usize>,
    /// The size of the fault, such as the factor of `scale`. Its meaning depends on the kind.
    pub by: Option<f64>,
}

const KEYS: [&str; 7] = ["rank", "layer", "op", "expert", "chunk", "token", "by"];

impl FromStr for Fault {
    type Err = anyhow::Error;

    fn from_str(spec: &str) -> Result<Self> {
        let (name, settings) = spec.split_once(':').unwrap_or((spec, ""));
        let Ok(kind) = Kind::from_str(name.trim(), true) else {
            let known: Vec<String> = Kind::value_variants().iter().map(Kind::to_string).collect();
            let nearest = text::nearest(name, known.iter().map(String::as_str));
            let guess = nearest.map_or(".".to_owned(), |kind| format!("; did you mean `{kind}`?"));
            bail!("no such fault{guess} The kinds are: {}", known.join(", "));
        };
        let (mut rank, mut layer, mut op, mut expert) = (None, None, None, None);
        let (mut chunk, mut token, mut by) = (None, None, None);
        let mut given = Vec::new();
        for setting in settings.split(',').filter(|setting| !setting.trim().is_empty()) {
            let (key, value) = setting
                .split_once('=')
                .with_context(|| format!("write `{setting}` as key=value"))?;
            let (key, value) = (key.trim(), value.trim());
            let number = || {
                value.parse().ok().with_context(|| format!("`{key}` must be a whole number from 0"))
            };
            ensure!(!given.contains(&key), "`{key}` is given twice");
            given.push(key);
            match key {
                "rank" if value == "all" => {}
                "rank" => rank = Some(Rank(number()?)),
                "layer" => layer = Some(Layer(number()?)),
                "expert" => expert = Some(number()?),
                "chunk" => chunk = Some(number()?),
                "token" => token = Some(number()?),
                "op" => {
                    op = Op::from_str(value, true).ok();
                    ensure!(
                        op.is_some(),
                        "`op` must be embed, attention, deltanet, mlp, moe or logits"
                    );
                }
                "by" => {
                    by = value.parse().ok();
                    ensure!(by.is_some_and(f64::is_finite), "`by` must be a number");
                }
                _ => bail!("unknown key `{key}`; {}", text::suggest(key, KEYS)),
            }
        }
        ensure!(
            given.contains(&"rank"),
            "`rank` is required, as in `{kind}:rank=1` or `{kind}:rank=all`"
        );
        ensure!(chunk.is_none() || token.is_none(), "give `chunk` or `token`, not both");
        if expert.is_some() {
            ensure!(
                matches!(kind, Kind::ScaleExpert | Kind::ZeroRow | Kind::FlipBit),
                "`{kind}` does not take `expert`; `scale_expert`, `zero_row` and `flip_bit` do"
            );
            ensure!(*op.get_or_insert(Op::Moe) == Op::Moe, "`expert` only applies to op=moe");
        }
        if let Some((only, asked)) = kind.op().zip(op) {
            ensure!(only == asked, "`{kind}` only applies to op={only}");
        }
        Ok(Self { spec: spec.to_owned(), kind, rank, layer, op, expert, chunk, token, by })
    }
}

impl Fault {
    pub fn affects(&self, rank: Rank) -> bool {
        self.rank.is_none_or(|target| target == rank)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(tpgate_testing::seeded())]
        #[test]
        fn a_spec_is_accepted_exactly_when_its_settings_are_valid(
            rank in "[0-9]{1,3}|all|-1|x|",
            key in "layer|chunk|token|by|lyer|rank",
            value in "[0-9]{1,3}|nan|=|",
        ) {
            let valid = (rank == "all" || rank.parse::<usize>().is_ok())
                && !["lyer", "rank"].contains(&&*key)
                && value.parse::<usize>().is_ok();
            let parsed = format!("scale:rank={rank},{key}={value}").parse::<Fault>();
            prop_assert_eq!(parsed.as_ref().ok().map(|it| it.rank), valid.then(|| rank.parse().ok().map(Rank)));
        }
    }
}
