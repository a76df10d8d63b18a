//! Builds a checkpoint's tokenizer from its files, as transformers' `AutoTokenizer` does.

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
    TokenizerImpl, models::bpe::BPE, processors::template::TemplateProcessing,
};
use tpgate_base::{files, refusal::RefusalKind::Unsupported};

use super::{
    Source,
    added::{AddedTokens, Outline},
    choice,
    class::Class,
    mistral,
};
use crate::source::OpenFile;

pub const SAVED: &str = "tokenizer.json";
const UNMERGED: &str = "vocab.json";

/// The file that holds the vocabulary, if the checkpoint has one.
pub fn vocabulary(source: &Source, settings: &Value) -> Result<Option<OpenFile>> {
    // A checkpoint may have a file such as `tokenizer.4.0.0.json` for each release from then on.
    let versioned = settings["fast_tokenizer_files"].as_array().into_iter().flatten();
    let is_for_version_5 = |name: &&str| {
        let major = name.strip_prefix("tokenizer.").and_then(|rest| rest.split('.').next());
        major.and_then(|it| it.parse::<u32>().ok()).is_some_and(|it| it <= 5) && !name.contains('/')
    };
    let saved = versioned.filter_map(Value::as_str).filter(is_for_version_5).max().unwrap_or(SAVED);
    source.optional(saved)?.map_or_else(|| source.optional(UNMERGED), |file| Ok(Some(file)))
}

/// `file` is the result of [`vocabulary`], and `settings` is `tokenizer_config.json`. The
/// result has no chat template yet.
pub fn load(source: &Source, file: &OpenFile, settings: &Value) -> Result<super::Tokenizer> {
    let broken = |error| anyhow!("{}: {error}; copy or download it again", file.label);
    let (text, is_saved) = (file.text()?, file.name != UNMERGED);
    let outline: Outline = match is_saved {
        true => serde_json::from_str(&text).map_err(Into::into).map_err(broken)?,
        false => Outline::default(),
    };
    let config: Value = source.json_or_default("config.json")?;
    let chosen = choice::class(source, &config, settings, text.contains("\"ByteLevel\""));
    let note = chosen.err().map(|declared| {
        format!(
            "{}: used as it is, since `tokenizer_class` {declared} is not implemented; a golden \
             shows whether transformers gives the same ids",
            file.label
        )
    });
    let class = chosen.unwrap_or(Class::AsSaved);

    let mut tokenizer = match (is_saved, class) {
        (true, Class::AsSaved) => parse(&text).map_err(broken)?,
        (true, _) => rebuild(&text, class, settings).map_err(broken)?,
        (false, _) => {
            ensure!(
                !matches!(class, Class::AsSaved | Class::Llama),
                Unsupported.because(format!(
                    "{}: it needs a `tokenizer_class` of Qwen2Tokenizer or GPT2Tokenizer in \
                     tokenizer_config.json; set one, or add {SAVED}",
                    file.label
                ))
            );
            class.build(vocabulary_and_merges(source, file, &text)?, settings).map_err(broken)?
        }
    };
    let added = AddedTokens::read(source, settings, outline, class)?;
    added.add_to(&mut tokenizer, class).map_err(broken)?;
    mistral::fix_regex(&mut tokenizer, &config, settings).map_err(broken)?;
    let special = added.variables();
    // transformers leaves `add_bos_token` and `add_eos_token` to `tokenizer.json` if there is one.
    if !is_saved {
        add_bos_and_eos(&mut tokenizer, settings, &special).map_err(broken)?;
    }
    tokenizer.set_encode_special_tokens(settings["split_special_tokens"] == true);
    // Padding or truncation settings left over from training would silently change the prompt.
    tokenizer.with_padding(None).with_truncation(None).map_err(broken)?;
    Ok(super::Tokenizer { special, note, ..super::Tokenizer::new(tokenizer, file.label.clone()) })
}

/// Parses `tokenizer.json`, trying BPE first. That is faster, because the `tokenizers` crate copies
/// the model twice when it has to work out the model's type.
fn parse(json: &str) -> tokenizers::Result<Tokenizer> {
    type Bpe = TokenizerImpl<
        BPE,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >;
    serde_json::from_str::<Bpe>(json).map(Into::into).or_else(|_| json.parse())
}

/// Builds a class's tokenizer from the two parts of `tokenizer.json` that the class keeps.
fn rebuild(json: &str, class: Class, settings: &Value) -> tokenizers::Result<Tokenizer> {
    #[derive(Deserialize)]
    struct Kept {
        model: BPE,
        post_processor: Option<PostProcessorWrapper>,
    }
    let Kept { model, post_processor } = serde_json::from_str(json)?;
    let mut tokenizer = class.build(model, settings)?;
    tokenizer.with_post_processor(post_processor);
    Ok(tokenizer)
}

fn vocabulary_and_merges(source: &Source, file: &OpenFile, vocabulary: &str) -> Result<BPE> {
    let vocabulary: tokenizers::models::bpe::Vocab =
        files::parse_json(vocabulary).context(file.label.clone())?;
    let merges = source.required("merges.txt")?;
    let text = merges.text()?;
    let lines = (1..).zip(text.lines());
    let pair = |(number, line): (usize, &str)| {
        let (left, right) = line.split_once(' ').with_context(|| {
            format!("{}: line {number} is not two tokens; download it again", merges.label)
        })?;
        Ok((left.to_owned(), right.to_owned()))
    };
    let lines = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with("#version"));
    let pairs = lines.map(pair).collect::<Result<_>>()?;
    let model = BPE::builder().vocab_and_merges(vocabulary, pairs).build();
    model.map_err(|error| anyhow!("{}: {error}; check that it belongs to vocab.json", merges.label))
}

fn add_bos_and_eos(
    tokenizer: &mut Tokenizer,
    settings: &Value,
    special: &Map<String, Value>,
) -> tokenizers::Result<()> {
    let [bos, eos] = ["bos_token", "eos_token"].map(|name| {
        let text = special.get(name).filter(|_| settings[format!("add_{name}")] == true)?;
        Some((name, tokenizer.token_to_id(text.as_str()?)?))
    });
    let pieces = [bos.map(|(name, _)| name), Some("$A"), eos.map(|(name, _)| name)];
    let processor = TemplateProcessing::builder()
        .try_single(Vec::from_iter(pieces.into_iter().flatten()))?
        .special_tokens(Vec::from_iter(bos.into_iter().chain(eos)))
        .build()?;
    tokenizer.with_post_processor(Some(processor));
    Ok(())
}
