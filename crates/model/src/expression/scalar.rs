//! Compiles the usual expressions, which compare and compute with plain values, into a tree that reads fields
//! in place and allocates nothing. Whenever it is not sure of the answer, as for any error, it gives none, and
//! the interpreter decides.

use std::cmp::Ordering;

use cel::{
    IdedExpr,
    common::ast::{CallExpr, Expr, LiteralValue, operators},
};

use super::{WHOLE_RECORD, names::as_written};

/// Larger integers are not all exact as floats.
const LARGEST_EXACT: u64 = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(&'a str),
    /// This stands for a list or a map, of which only its presence can be tested here.
    Nested,
}

#[derive(Debug)]
pub(super) enum Node {
    Constant(Scalar<'static>),
    Text(String),
    Field(String),
    Has(String),
    /// The right side counts only if the left side is not this value.
    Logic(bool, Box<[Node; 2]>),
    If(Box<[Node; 3]>),
    In(Box<Node>, Vec<Node>),
    Unary(fn(Scalar) -> Option<Scalar<'static>>, Box<Node>),
    Binary(fn(Scalar, Scalar) -> Option<Scalar<'static>>, Box<[Node; 2]>),
}

impl Scalar<'_> {
    fn float(self) -> Option<f64> {
        match self {
            Scalar::Int(number) => Some(number as f64),
            Scalar::Float(number) => Some(number),
            _ => None,
        }
    }

    fn bool(self) -> Option<bool> {
        if let Scalar::Bool(value) = self { Some(value) } else { None }
    }
}

fn finite(number: f64) -> Option<Scalar<'static>> {
    number.is_finite().then_some(Scalar::Float(number))
}

fn order(a: Scalar, b: Scalar) -> Option<Ordering> {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) => Some(a.cmp(&b)),
        (Scalar::Text(a), Scalar::Text(b)) => Some(a.cmp(b)),
        (Scalar::Int(whole), _) | (_, Scalar::Int(whole)) if whole.unsigned_abs() > LARGEST_EXACT => None,
        _ => a.float()?.partial_cmp(&b.float()?),
    }
}

fn equals(a: Scalar, b: Scalar) -> Option<bool> {
    match (a, b) {
        (Scalar::Nested, _) | (_, Scalar::Nested) => None,
        (Scalar::Int(_) | Scalar::Float(_), Scalar::Int(_) | Scalar::Float(_)) => {
            order(a, b).map(Ordering::is_eq)
        }
        _ => Some(a == b),
    }
}

/// Computes with two integers as integers, and with any other numbers as floats.
#[inline(always)]
fn compute(
    operands: (Scalar, Scalar),
    whole: impl FnOnce(i64, i64) -> Option<i64>,
    float: impl FnOnce(f64, f64) -> f64,
) -> Option<Scalar<'static>> {
    match operands {
        (Scalar::Int(a), Scalar::Int(b)) => whole(a, b).map(Scalar::Int),
        (a, b) => finite(float(a.float()?, b.float()?)),
    }
}

fn divide(a: Scalar, b: Scalar) -> Option<Scalar<'static>> {
    match (a, b) {
        (Scalar::Int(a), Scalar::Int(b)) if a.checked_rem(b)? == 0 => Some(Scalar::Int(a / b)),
        _ => finite(a.float()? / b.float()?),
    }
}

fn texts<'a>(
    a: Scalar<'a>,
    b: Scalar<'a>,
    test: impl FnOnce(&str, &'a str) -> bool,
) -> Option<Scalar<'static>> {
    let (Scalar::Text(a), Scalar::Text(b)) = (a, b) else { return None };
    Some(Scalar::Bool(test(a, b)))
}

fn unary(name: &str) -> Option<fn(Scalar) -> Option<Scalar<'static>>> {
    Some(match name {
        operators::LOGICAL_NOT => |a| Some(Scalar::Bool(!a.bool()?)),
        operators::NEGATE => |a| compute((a, a), |a, _| a.checked_neg(), |a, _| -a),
        "double" => |a| finite(a.float()?),
        "int" => |a| match a {
            Scalar::Int(number) => Some(Scalar::Int(number)),
            Scalar::Float(number) if number.abs() < LARGEST_EXACT as f64 => Some(Scalar::Int(number as i64)),
            _ => None,
        },
        _ => return None,
    })
}

fn of_math(name: &str) -> Option<fn(Scalar) -> Option<Scalar<'static>>> {
    Some(match name {
        "abs" => |a| compute((a, a), |a, _| a.checked_abs(), |a, _| a.abs()),
        "round" => |a| finite(a.float()?.round()),
        "floor" => |a| finite(a.float()?.floor()),
        "ceil" => |a| finite(a.float()?.ceil()),
        _ => return None,
    })
}

fn method(name: &str) -> Option<fn(Scalar, Scalar) -> Option<Scalar<'static>>> {
    Some(match name {
        "startsWith" => |a, b| texts(a, b, |a, b| a.starts_with(b)),
        "endsWith" => |a, b| texts(a, b, |a, b| a.ends_with(b)),
        "contains" => |a, b| texts(a, b, |a, b| a.contains(b)),
        _ => return None,
    })
}

/// CEL's own arithmetic is left in the tree only where both sides are known to be integers.
fn binary(name: &str) -> Option<fn(Scalar, Scalar) -> Option<Scalar<'static>>> {
    Some(match name {
        operators::EQUALS => |a, b| Some(Scalar::Bool(equals(a, b)?)),
        operators::NOT_EQUALS => |a, b| Some(Scalar::Bool(!equals(a, b)?)),
        operators::LESS => |a, b| Some(Scalar::Bool(order(a, b)?.is_lt())),
        operators::LESS_EQUALS => |a, b| Some(Scalar::Bool(order(a, b)?.is_le())),
        operators::GREATER => |a, b| Some(Scalar::Bool(order(a, b)?.is_gt())),
        operators::GREATER_EQUALS => |a, b| Some(Scalar::Bool(order(a, b)?.is_ge())),
        "@add" | operators::ADD => |a, b| compute((a, b), i64::checked_add, |a, b| a + b),
        "@subtract" | operators::SUBSTRACT => |a, b| compute((a, b), i64::checked_sub, |a, b| a - b),
        "@multiply" | operators::MULTIPLY => |a, b| compute((a, b), i64::checked_mul, |a, b| a * b),
        "@remainder" | operators::MODULO => |a, b| compute((a, b), i64::checked_rem, |a, b| a % b),
        "@divide" => divide,
        operators::DIVIDE => |a, b| compute((a, b), i64::checked_div, |_, _| f64::NAN),
        _ => return None,
    })
}

fn is_named(node: &IdedExpr, name: &str) -> bool {
    matches!(&node.expr, Expr::Ident(own) if own == name)
}

impl Node {
    /// Returns `None` if any part of the expression needs the interpreter.
    pub(super) fn compile(node: &IdedExpr) -> Option<Node> {
        Some(match &node.expr {
            Expr::Literal(LiteralValue::Null) => Node::Constant(Scalar::Null),
            Expr::Literal(LiteralValue::Boolean(value)) => Node::Constant(Scalar::Bool(*value.inner())),
            Expr::Literal(LiteralValue::Int(number)) => Node::Constant(Scalar::Int(*number.inner())),
            Expr::Literal(LiteralValue::Double(number)) => Node::Constant(finite(*number.inner())?),
            Expr::Literal(LiteralValue::String(text)) => Node::Text(text.inner().to_owned()),
            Expr::Ident(name) if name != WHOLE_RECORD && !name.starts_with('.') => {
                Node::Field(as_written(name).to_owned())
            }
            Expr::Select(select) if is_named(&select.operand, WHOLE_RECORD) => match select.test {
                true => Node::Has(select.field.clone()),
                false => Node::Field(select.field.clone()),
            },
            Expr::Call(call) => Node::call(call)?,
            _ => return None,
        })
    }

    fn call(CallExpr { func_name, target, args }: &CallExpr) -> Option<Node> {
        let one = |node| Node::compile(node).map(Box::new);
        let two = |a, b| Some(Box::new([Node::compile(a)?, Node::compile(b)?]));
        Some(match (func_name.as_str(), target.as_deref(), &args[..]) {
            (operators::LOGICAL_AND, None, [a, b]) => Node::Logic(false, two(a, b)?),
            (operators::LOGICAL_OR, None, [a, b]) => Node::Logic(true, two(a, b)?),
            (operators::CONDITIONAL, None, [test, a, b]) => {
                Node::If(Box::new([Node::compile(test)?, Node::compile(a)?, Node::compile(b)?]))
            }
            (operators::IN, None, [a, IdedExpr { expr: Expr::List(list), .. }])
                if list.optional_indices.is_empty() =>
            {
                Node::In(one(a)?, list.elements.iter().map(Node::compile).collect::<Option<_>>()?)
            }
            (operators::INDEX, None, [whole, name]) if is_named(whole, WHOLE_RECORD) => {
                let Node::Text(name) = Node::compile(name)? else { return None };
                Node::Field(name)
            }
            (name, Some(target), [a]) if is_named(target, "math") => Node::Unary(of_math(name)?, one(a)?),
            (name, Some(target), [a]) => Node::Binary(method(name)?, two(target, a)?),
            (name, None, [a]) => Node::Unary(unary(name)?, one(a)?),
            (name, None, [a, b]) => Node::Binary(binary(name)?, two(a, b)?),
            _ => return None,
        })
    }

    pub(super) fn evaluate<'a>(&'a self, field: &impl Fn(&str) -> Option<Scalar<'a>>) -> Option<Scalar<'a>> {
        match self {
            Node::Constant(value) => Some(*value),
            Node::Text(text) => Some(Scalar::Text(text)),
            Node::Field(name) => field(name).filter(|value| !matches!(value, Scalar::Nested)),
            Node::Has(name) => Some(Scalar::Bool(field(name).is_some())),
            Node::Logic(decisive, sides) => {
                let left = sides[0].evaluate(field)?.bool()?;
                Some(Scalar::Bool(if left == *decisive { left } else { sides[1].evaluate(field)?.bool()? }))
            }
            Node::If(parts) => parts[if parts[0].evaluate(field)?.bool()? { 1 } else { 2 }].evaluate(field),
            Node::In(value, items) => {
                let value = value.evaluate(field)?;
                let found = items
                    .iter()
                    .try_fold(false, |found, item| Some(found | equals(value, item.evaluate(field)?)?));
                found.map(Scalar::Bool)
            }
            Node::Unary(function, operand) => function(operand.evaluate(field)?),
            Node::Binary(function, sides) => function(sides[0].evaluate(field)?, sides[1].evaluate(field)?),
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, seq::IndexedRandom};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::expression::{Expression, Value};

    const VALUES: [Scalar; 16] = [
        Scalar::Null,
        Scalar::Bool(true),
        Scalar::Bool(false),
        Scalar::Int(0),
        Scalar::Int(-1),
        Scalar::Int(7),
        Scalar::Int(i64::MIN),
        Scalar::Int((1 << 53) + 1),
        Scalar::Float(0.0),
        Scalar::Float(-0.0),
        Scalar::Float(7.0),
        Scalar::Float(-2.5),
        Scalar::Float(1e308),
        Scalar::Text(""),
        Scalar::Text("7"),
        Scalar::Text("7é"),
    ];
    const LEAVES: &str = "a b a b type math missing record.a record['b'] has(record.a) has(record.missing) 0 2 7 -3 0.5 7.0 null true '7' 'é'";
    const FORMS: &str = "$+$ $-$ $*$ $/$ $%$ $==$ $!=$ $<$ $<=$ $>$ $>=$ $&&$ $||$ $?$:$ !$ -$ int($) double($) $_in[$,$] \
        math.abs($) math.round($) math.floor($) math.ceil($) $.startsWith($) $.endsWith($) $.contains($)";

    fn text(random: &mut ChaCha8Rng, depth: u32) -> String {
        let choices: Vec<_> = if depth == 0 { LEAVES } else { FORMS }.split_whitespace().collect();
        let form = choices.choose(random).unwrap().replace('_', " ");
        let piece = |c: char| match c {
            '$' => {
                let depth = random.random_range(0..depth);
                format!("({})", text(random, depth))
            }
            c => c.to_string(),
        };
        form.chars().map(piece).collect()
    }

    fn interpreted(scalar: Scalar) -> Value {
        match scalar {
            Scalar::Null | Scalar::Nested => Value::Null,
            Scalar::Bool(value) => value.into(),
            Scalar::Int(number) => number.into(),
            Scalar::Float(number) => number.into(),
            Scalar::Text(text) => text.into(),
        }
    }

    #[test]
    fn whatever_it_answers_the_interpreter_answers_too() {
        let (mut random, mut answered) = (ChaCha8Rng::seed_from_u64(1), 0);
        for round in 0..600 {
            let text = text(&mut random, 1 + round % 3);
            let expression = Expression::compile(&text).unwrap();
            // Only the interpreter knows whether `math` before a dot is the field or the library.
            assert!(expression.scalar.is_some() || text.contains("(math)."), "{text}");
            for _ in 0..60 {
                let fields =
                    ["a", "b", "type", "math"].map(|name| (name, *VALUES.choose(&mut random).unwrap()));
                let field = |name: &str| Some(fields.iter().find(|(own, _)| *own == name)?.1);
                let Some(quick) = expression.evaluate_scalar(field) else { continue };
                let whole = || {
                    std::collections::HashMap::from(fields.map(|(name, own)| (name, interpreted(own)))).into()
                };
                let slow = expression.evaluate(|name| {
                    if name == WHOLE_RECORD { Some(whole()) } else { field(name).map(interpreted) }
                });
                // The text of a value tells 7 from 7.0, and 0.0 from -0.0.
                assert_eq!(
                    format!("{slow:?}"),
                    format!("Ok({:?})", interpreted(quick)),
                    "{text} on {fields:?}"
                );
                answered += 1;
            }
        }
        assert!(answered > 5000, "{answered}");
    }
}
