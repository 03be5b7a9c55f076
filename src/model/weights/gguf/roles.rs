//! What llama.cpp's converter calls each tensor, and where it has moved the rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::model::architecture::{Architecture, AttentionGate, AttentionLayer, Mixer, NormKind};
use crate::model::weights::checkpoint::{StoredRow, TensorInfo};
use crate::ops::{DeltaShape, KvShape, RecurrentKind, RecurrentShape};

/// A tensor that the network reads, by its name in transformers and in GGUF.
pub(super) struct Role {
    pub ours: String,
    pub theirs: String,
    pub stored_row: Option<StoredRow>,
}

struct Roles<'a> {
    family: &'a str,
    architecture: &'a Architecture,
    /// What comes before our names, and before the file's.
    prefixes: [String; 2],
    all: Vec<Role>,
}

pub(super) fn roles(family: &str, architecture: &Architecture) -> Vec<Role> {
    let Architecture { names, embeddings, biases, per_layer, .. } = architecture;
    let mut roles = Roles { family, architecture, prefixes: Default::default(), all: Vec::new() };
    roles.add(embeddings.tokens, "token_embd", false);
    roles.add(embeddings.positions, "position_embd", false);
    roles.add_norm(
        names.final_norm,
        if family == "lfm2" { "token_embd_norm" } else { "output_norm" },
    );
    if let Some(head) = architecture.lm_head.filter(|head| !head.tied) {
        roles.add(head.names[0], "output", false);
    }
    roles.add(per_layer.map(|inputs| inputs.table), "per_layer_token_embd", false);
    roles.add(per_layer.map(|inputs| inputs.projection), "per_layer_model_proj", false);
    roles.add_norm(per_layer.map(|inputs| inputs.norm), "per_layer_proj_norm");

    for (index, layer) in architecture.layers.iter().enumerate() {
        roles.prefixes = [format!("{}.{index}.", names.layers), format!("blk.{index}.")];
        roles.add_norm(names.attention_norm, "attn_norm");
        match layer.mixer {
            Mixer::Attention(layer) => roles.add_attention(layer),
            Mixer::Recurrent(shape) => roles.add_recurrence(shape),
        }
        roles.add_norm(names.attention_out_norm, "post_attention_norm");
        roles.add_norm(
            names.mlp_norm,
            if family == "qwen35" { "post_attention_norm" } else { "ffn_norm" },
        );
        roles.add(names.mlp_gate, "ffn_gate", biases.mlp);
        roles.add(names.mlp_up, "ffn_up", biases.mlp);
        roles.add(names.mlp_down, "ffn_down", biases.mlp);
        roles.add_norm(names.mlp_out_norm, "post_ffw_norm");
        roles.add(per_layer.map(|inputs| inputs.gate), "inp_gate", false);
        roles.add(per_layer.map(|inputs| inputs.out), "proj", false);
        roles.add_norm(per_layer.map(|inputs| inputs.out_norm), "post_norm");
        if let Some(name) = names.layer_scalar {
            roles.add_tensor(name, "layer_output_scale.weight", None);
        }
    }
    roles.all
}

impl Roles<'_> {
    fn add_tensor(&mut self, ours: &str, theirs: &str, stored_row: Option<StoredRow>) {
        let [ours, theirs] = [self.prefixes[0].clone() + ours, self.prefixes[1].clone() + theirs];
        self.all.push(Role { ours, theirs, stored_row });
    }

    fn add_moved(
        &mut self,
        ours: &str,
        theirs: &str,
        has_bias: bool,
        stored_row: Option<StoredRow>,
    ) {
        for suffix in ["weight"].into_iter().chain(has_bias.then_some("bias")) {
            self.add_tensor(
                &format!("{ours}.{suffix}"),
                &format!("{theirs}.{suffix}"),
                stored_row.clone(),
            );
        }
    }

    /// Adds a layer's weight and any bias, if the network has that layer.
    fn add(&mut self, ours: impl Into<Option<&'static str>>, theirs: &str, has_bias: bool) {
        if let Some(ours) = ours.into() {
            self.add_moved(ours, theirs, has_bias, None);
        }
    }

    fn add_norm(&mut self, ours: impl Into<Option<&'static str>>, theirs: &str) {
        self.add(ours, theirs, self.architecture.norm == NormKind::Layer);
    }

    fn add_attention(&mut self, layer: AttentionLayer) {
        let Architecture { names, biases, shape, .. } = self.architecture;
        let theirs = match (names.qkv.len(), layer.reads) {
            (1, _) => &["attn_qkv"][..],
            (_, Some(_)) => &["attn_q"],
            (_, None) => &["attn_q", "attn_k", "attn_v"],
        };
        for (ours, theirs) in names.qkv.iter().zip(theirs) {
            self.add_moved(ours, theirs, biases.qkv, attention_rows(self.family, theirs, *shape));
        }
        self.add(names.qk_norms.map(|[queries, _]| queries), "attn_q_norm", false);
        self.add(
            names.qk_norms.map(|[_, keys]| keys).filter(|_| layer.reads.is_none()),
            "attn_k_norm",
            false,
        );
        if let Some(AttentionGate::ByHead(name)) = names.attention_gate {
            self.add(name, "attn_gate", false);
        }
        self.add(names.attention_out, "attn_output", biases.attention_out);
    }

    fn add_recurrence(&mut self, shape: RecurrentShape) {
        let (names, has_bias) =
            (&self.architecture.names.recurrent, self.architecture.biases.recurrent);
        let RecurrentKind::GatedDelta(delta) = shape.kind else {
            self.add(names.inputs[0], "shortconv.in_proj", has_bias);
            self.add(names.convolution, "shortconv.conv", has_bias);
            return self.add(names.out, "shortconv.out_proj", has_bias);
        };
        let values = tiled_rows(delta, 2 * delta.key_width(), delta.value_size);
        let (gates, heads) = (tiled_rows(delta, 0, delta.value_size), tiled_rows(delta, 0, 1));
        let inputs = [
            ("attn_qkv", &values),
            ("ssm_beta", &heads),
            ("ssm_alpha", &heads),
            ("attn_gate", &gates),
        ];
        for (ours, (theirs, rows)) in names.inputs.iter().zip(inputs) {
            self.add_moved(ours, theirs, false, rows.clone());
        }
        self.add_moved(names.convolution, "ssm_conv1d", false, values);
        self.add_tensor(names.rates, "ssm_a", heads.clone());
        self.add_tensor(names.rate_biases, "ssm_dt.bias", heads);
        self.add(names.norm, "ssm_norm", false);
        self.add(names.out, "ssm_out", false);
    }
}

/// The converter puts value heads of `size` rows, from row `first` on, in [`DeltaShape::tiled`] order.
fn tiled_rows(delta: DeltaShape, first: usize, size: usize) -> Option<StoredRow> {
    let stored = move |row: usize| match row.checked_sub(first) {
        Some(row) => first + delta.tiled(row / size) * size + row % size,
        None => row,
    };
    (delta.key_heads != delta.value_heads).then(|| Arc::new(stored) as _)
}

fn attention_rows(family: &str, layer: &str, shape: KvShape) -> Option<StoredRow> {
    let (size, half) = (shape.head_size, shape.head_size / 2);
    match (family, layer) {
        // The two dimensions that rotate together become neighbours.
        ("llama" | "granite" | "smollm3", "attn_q" | "attn_k") => {
            Some(Arc::new(move |row| row - row % size + row % half * 2 + row % size / half))
        }
        // All queries come first, then all keys, then all values.
        ("gptneox", "attn_qkv") => Some(Arc::new(move |row| {
            row / size % 3 * shape.width() + row / (3 * size) * size + row % size
        })),
        _ => None,
    }
}

/// Newer converters stack pairs of a delta net's matrices. This gives each its own name again.
pub(super) fn separate(stored: &mut BTreeMap<String, TensorInfo>, architecture: &Architecture) {
    for (index, layer) in architecture.layers.iter().enumerate() {
        let Mixer::Recurrent(RecurrentShape { kind: RecurrentKind::GatedDelta(delta), .. }) =
            layer.mixer
        else {
            continue;
        };
        let name = |layer| format!("blk.{index}.{layer}.weight");
        for (both, upper, lower, rows) in [
            ("attn_qkv_gate", "attn_qkv", "attn_gate", delta.convolved()),
            ("ssm_beta_alpha", "ssm_beta", "ssm_alpha", delta.value_heads),
        ] {
            if let Some(info) = stored.remove(&name(both))
                && let (&[all, columns], Ok(encoding)) = (&info.shape[..], &info.encoding)
                && all > rows
            {
                let start = info.start + encoding.bytes(rows * columns) as u64;
                stored
                    .insert(name(upper), TensorInfo { shape: vec![rows, columns], ..info.clone() });
                stored.insert(
                    name(lower),
                    TensorInfo { shape: vec![all - rows, columns], start, ..info },
                );
            }
        }
    }
}

/// Whether a tensor is of the `extra` layers of a multi-token head, or is for keys and values that its layer
/// takes from another layer.
pub(super) fn is_unused(name: &str, architecture: &Architecture, extra: usize) -> bool {
    let parts = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
    let Some((Ok(index), rest)) = parts.map(|(index, rest)| (index.parse::<usize>(), rest)) else {
        return false;
    };
    match architecture.layers.get(index) {
        Some(layer) => {
            layer.only_reads() && (rest.starts_with("attn_k") || rest.starts_with("attn_v"))
        }
        None => index - architecture.layers.len() < extra,
    }
}
