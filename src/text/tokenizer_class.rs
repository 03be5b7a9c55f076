//! Where transformers does not follow `tokenizer.json`.
//!
//! Some of its classes take only the vocabulary from that file, and build the steps around it from
//! `tokenizer_config.json`.

use tokenizers::decoders::sequence::Sequence as Decoders;
use tokenizers::decoders::{byte_fallback::ByteFallback, fuse::Fuse, strip::Strip};
use tokenizers::normalizers::{BertNormalizer, NFC, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence as Splitters;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{
    DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
};

use crate::error::Result;
use crate::hub::config::Config;

const SPACE: char = '▁';

fn family_and_class(config: &Config, settings: &Config) -> Result<(String, Option<String>)> {
    let named = settings.get::<String>("tokenizer_class")?;
    let class =
        named.or(config.get("tokenizer_class")?).map(|name| name.trim_end_matches("Fast").into());
    Ok((config.get("model_type")?.unwrap_or_default(), class))
}

/// Whether the Tokenizer's class gives the Model `token_type_ids`.
pub(crate) fn gives_segments(config: &Config, settings: &Config) -> Result<bool> {
    let listed = settings.get::<Vec<String>>("model_input_names")?;
    let (family, class) = family_and_class(config, settings)?;
    let is_bert = class.map_or(["bert", "nomic_bert"].contains(&family.as_str()), |class| {
        class == "BertTokenizer"
    });
    Ok(listed.map_or(is_bert, |names| names.iter().any(|name| name == "token_type_ids")))
}

/// Rebuilds the `tokenizer`'s steps as its class would: the class in `settings`, or else the family's.
pub(crate) fn follow(tokenizer: &mut Tokenizer, config: &Config, settings: &Config) -> Result<()> {
    let flag = |key| settings.get::<bool>(key);
    let (family, class) = family_and_class(config, settings)?;
    let is_encoder = ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert", "nomic_bert"]
        .contains(&family.as_str());
    let prefix_space = flag("add_prefix_space")?;
    let bytes = ByteLevel::default().add_prefix_space(prefix_space == Some(true));
    match (family.as_str(), class.as_deref()) {
        ("llama", Some("LlamaTokenizer"))
            if !tokenizer.get_pre_tokenizer().is_some_and(is_byte_level) =>
        {
            let scheme = match (prefix_space, flag("legacy")?) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            let mut steps: Vec<DecoderWrapper> = vec![
                Replace::new(SPACE.to_string(), " ")?.into(),
                ByteFallback::new().into(),
                Fuse::new().into(),
            ];
            steps.extend((scheme != PrependScheme::Never).then(|| Strip::new(' ', 1, 0).into()));
            tokenizer.with_decoder(Some(Decoders::new(steps)));
            rebuild(tokenizer, None, Metaspace::new(SPACE, scheme, false).into())
        }
        ("gpt_neox", None | Some("GPTNeoXTokenizer")) => {
            tokenizer.with_post_processor(None::<PostProcessorWrapper>);
            rebuild(tokenizer, Some(NFC.into()), bytes.into())
        }
        ("bert" | "mpnet" | "distilbert" | "nomic_bert", None)
        | (_, Some("BertTokenizer" | "MPNetTokenizer" | "DistilBertTokenizer"))
            if is_encoder =>
        {
            let [chinese, lower] = [flag("tokenize_chinese_chars")?, flag("do_lower_case")?]
                .map(|set| set != Some(false));
            let normalizer = BertNormalizer::new(true, chinese, flag("strip_accents")?, lower);
            rebuild(
                tokenizer,
                Some(normalizer.into()),
                tokenizers::pre_tokenizers::bert::BertPreTokenizer.into(),
            )
        }
        ("roberta", None) | (_, Some("RobertaTokenizer")) if is_encoder => {
            rebuild(tokenizer, None, bytes.into())
        }
        ("xlm-roberta", None) | (_, Some("XLMRobertaTokenizer")) if is_encoder => {
            let scheme = if prefix_space == Some(false) {
                PrependScheme::Never
            } else {
                PrependScheme::Always
            };
            let steps = vec![WhitespaceSplit.into(), Metaspace::new(SPACE, scheme, true).into()];
            let table = tokenizer.get_normalizer().and_then(character_table).cloned();
            rebuild(tokenizer, table, Splitters::new(steps).into())
        }
        _ => Ok(()),
    }
}

fn rebuild(
    tokenizer: &mut Tokenizer,
    normalizer: Option<NormalizerWrapper>,
    splitter: PreTokenizerWrapper,
) -> Result<()> {
    tokenizer.with_normalizer(normalizer)?.with_pre_tokenizer(Some(splitter));
    Ok(())
}

fn is_byte_level(step: &PreTokenizerWrapper) -> bool {
    match step {
        PreTokenizerWrapper::Sequence(steps) => steps.as_ref().iter().any(is_byte_level),
        _ => matches!(step, PreTokenizerWrapper::ByteLevel(_)),
    }
}

/// SentencePiece's own normalisation, without the steps beside it.
fn character_table(step: &NormalizerWrapper) -> Option<&NormalizerWrapper> {
    match step {
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().find_map(character_table),
        _ => matches!(step, NormalizerWrapper::Precompiled(_)).then_some(step),
    }
}
