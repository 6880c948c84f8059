#include <cmath>

#include "containers/json.h"
#include "containers/msgpack.h"
#include "containers/pickle.h"
#include "containers/protobuf_text.h"
#include "containers/snappy.h"
#include "containers/sorted_table.h"
#include "containers/tree_json.h"
#include "containers/yaml.h"
#include "core/limits.h"
#include "support.h"

namespace tensorkeep::testing {
namespace {

Value random_value(std::mt19937& random, int depth, bool with_tuples) {
  const std::size_t kind = random() % (depth > 0 ? 9 : 6);
  if (kind == 0) return {};
  if (kind == 1) return random() % 2 == 0;
  if (kind == 2) return static_cast<std::int64_t>(std::uint64_t{random()} << 32 | random()) >> (random() % 64);
  if (kind == 3)
    return random() % 4 == 0 ? -HUGE_VAL
                             : std::ldexp(static_cast<double>(random()), static_cast<int>(random() % 200) - 100);
  if (kind == 4) return (random() % 2 ? "$é\"\n" : "key") + std::to_string(random());
  if (kind == 5) return Value::bytes(random_bytes(random, random() % 40));
  Value container = kind == 6 ? Value::map() : kind == 7 && with_tuples ? Value::tuple() : Value::list();
  for (std::size_t count = random() % 20; count > 0; --count) {
    const Value child = random_value(random, depth - 1, with_tuples);
    kind == 6 ? container.add(random_value(random, 0, false), child) : container.push_back(child);
  }
  return container;
}

Value unpickled(std::string bytes) {
  Cursor in(memory_source(std::move(bytes)));
  return read_pickle(in);
}

TEST(Containers, RandomTreesSurviveEveryEncoding) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 200; ++trial) {
    const Value value = random_value(random, 3, true);
    ASSERT_EQ(unpickled(write_pickle(value, {}, {})), value);
    std::vector<std::string> left_out;
    ASSERT_EQ(decode_tree(parse_json(to_json(encode_tree(value, left_out)))), value);
    ASSERT_TRUE(left_out.empty());
    const Value without_tuples = random_value(random, 3, false);
    Cursor in(memory_source(to_msgpack(without_tuples)));
    ASSERT_EQ(read_msgpack(in), without_tuples);
  }
}

TEST(Containers, JsonTakesPythonsNanOnlyOutsideStrings) {
  const Value value = parse_json(R"({"NaN \" Infinity": [NaN, -Infinity, 1e-9]})");
  const Value& list = value.at("NaN \" Infinity");
  EXPECT_TRUE(std::isnan(list.item(0).number()));
  EXPECT_EQ(list.item(1).number(), -HUGE_VAL);
  EXPECT_EQ(list.item(2).number(), 1e-9);
}

TEST(Containers, JsonNumbersAreRoundedRightlyAndWrittenAsPythonDoes) {
  EXPECT_EQ(to_json(parse_json("[9223372036854775807, 9223372036854775808, -0.0, 100.0, 1e-5, 1e16, 1e-999, 5e-324]")),
            "[9223372036854775807,9.223372036854776e+18,-0.0,100.0,1e-05,1e+16,0.0,5e-324]");
  std::mt19937_64 random(5);
  for (int trial = 0; trial < 5000; ++trial) {
    const auto number = std::bit_cast<double>(random());
    if (std::isfinite(number)) {
      ASSERT_EQ(parse_json(to_json(number)).number(), number);
    }
  }
}

TEST(Containers, JsonTextIsEscaped) {
  const Value odd("\"\\\n\x01\x7f é😀\xff");
  EXPECT_EQ(to_json(odd), "\"\\\"\\\\\\n\\u0001\x7f é😀\ufffd\"");
  EXPECT_EQ(to_json(odd, {.ascii = true}), R"("\"\\\n\u0001\u007f \u00e9\ud83d\ude00\ufffd")");
  EXPECT_EQ(to_json("\x7f\u009b é", {.for_terminal = true}), R"("\u007f\u009b é")");
  EXPECT_EQ(parse_json("\xef\xbb\xbf\"a\\u0000\\ud83d\\ude00\"").str(), std::string("a\0😀", 6));
}

TEST(Containers, BadJsonIsRefusedWithItsPlace) {
  EXPECT_TRUE(throws([] { parse_json("{\n  \"a\": tru}"); }, {"line 2"}));
  for (const std::string_view bad : {"", "[1,", "{\"a\":1} x", "[1,]", "\"\xff\"", "[01]", "[Na]", "[Inf]", "[NaN.5]",
                                     "[-Infinitye3]", R"(["\udc80"])", R"({"\udc80":1})"}) {
    EXPECT_TRUE(throws<DamagedError>([&] { parse_json(bad); }, {"invalid JSON"})) << bad;
    EXPECT_TRUE(throws<DamagedError>([&] { check_json(bad); }, {"invalid JSON"})) << bad;
  }
}

TEST(Containers, SnappyTakesEveryKindOfElement) {
  using namespace std::string_literals;
  const std::string long_literal = "\xf0\x45" + std::string(70, 'z');
  const std::string copies = "\x09\x02"s + "\x0a\x03\x00"s + "\x07\x09\x00\x00\x00"s;
  EXPECT_EQ(from_snappy("\x53\x04"
                        "ab" +
                        copies + long_literal),
            "ababababbabab" + std::string(70, 'z'));
  EXPECT_TRUE(throws(
      [] {
        from_snappy(
            "\x06\x04"
            "ab\x01\x03");
      },
      {"before its start"}));
  EXPECT_TRUE(throws(
      [] {
        from_snappy(
            "\x03\x04"
            "ab");
      },
      {"3 bytes"}));
  EXPECT_TRUE(throws([] { from_snappy("\xff\xff\xff\x7f"); }, {"cannot hold"}));
}

TEST(Containers, ATableOfManyBlocksFindsEachKeyAndNoOther) {
  std::mt19937 random(6);
  std::map<std::string, std::string> entries;
  while (entries.size() < 60) entries[random_bytes(random, random() % 4)] = random_bytes(random, random() % 100'000);
  const SortedTable table(memory_source(build_sorted_table(entries)));
  std::map<std::string, std::string> listed;
  table.for_each([&](std::string_view key, std::string_view value) { listed.emplace(key, value); });
  EXPECT_TRUE(listed == entries);
  for (const auto& [key, value] : entries) {
    EXPECT_TRUE(table.find(key) == value);
    EXPECT_FALSE(table.find(key + "none"));
  }
}

TEST(Containers, DeepNestingIsRefused) {
  const auto times = [](std::string_view part) { return replace_all(std::string(100'000, '?'), "?", part); };
  EXPECT_TRUE(throws([&] { parse_json(times("[")); }, {"limit of 400"}));
  EXPECT_TRUE(throws([&] { parse_protobuf_text(times("a{")); }, {"limit of 400"}));
  EXPECT_TRUE(throws([&] { unpickled("N" + times("\x85") + "."); }, {"limit of 400"}));
  Cursor in(memory_source(times("\x91")));
  EXPECT_TRUE(throws([&] { read_msgpack(in); }, {"limit of 400"}));
}

TEST(Containers, YamlOfTooManyLinesIsRefused) {
  EXPECT_TRUE(throws([] { parse_dumped_yaml(std::string(limits::kValues + 1, '\n')); }, {"limit of 20000000 lines"}));
}

TEST(Containers, PickleThatDoublesItselfIsRefused) {
  EXPECT_TRUE(throws([] { unpickled("N" + replace_all(std::string(60, '?'), "?", "2\x86") + "."); },
                     {"expand past the limit"}));
}

TEST(Containers, PickleCycleIsWrittenBack) {
  const Value list =
      unpickled(std::string("]q\x00h\x00"
                            "a.",
                            7));
  EXPECT_TRUE(list.item(0).is(Value::Kind::kBackReference));
  EXPECT_EQ(unpickled(write_pickle(list, {}, {})), list);
}

TEST(Containers, ProtobufTextTakesEscapesListsAndComments) {
  const Value parsed = parse_protobuf_text("a: \"caf\\303\\251\" '\\x41\\n' # note\r\n b <c: [1, -2]>; d {}");
  EXPECT_EQ(parsed["a"].str(), "caféA\n");
  EXPECT_EQ(to_json(parsed["b"]), R"({"c":"1","c":"-2"})");
  EXPECT_EQ(parse_protobuf_text("a: " + protobuf_quoted("C:\\x \"y\"\n"))["a"].str(), "C:\\x \"y\"\n");
  EXPECT_TRUE(throws<DamagedError>([] { parse_protobuf_text("a: 1\nb {"); }, {"line 2"}));
}

}  // namespace
}  // namespace tensorkeep::testing
