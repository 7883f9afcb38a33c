// Files that shardcheck 0.1.0 saved must open with nothing lost. Never regenerate format_v1/.
#include <shardcheck/edge_case.h>
#include <shardcheck/internal/file_io.h>
#include <shardcheck/serialization.h>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include <filesystem>

namespace shardcheck {
namespace {

using Json = nlohmann::json;

const std::filesystem::path format_v1_directory = FORMAT_V1_DIRECTORY;

/// Expects every value of `saved` at the same path in `rewritten`, which may have further keys.
/// `format_version` may increase.
void expect_values_preserved(Json saved, const std::string& rewritten) {
  saved.erase("format_version");
  for (const Json& operation : Json::diff(saved, Json::parse(rewritten))) {
    EXPECT_EQ(operation["op"], "add") << operation;
  }
}

/// Applies `rewrite` to the text of each file in `subdirectory`, and expects no value to change.
void expect_files_preserved(const std::string& subdirectory, int expected_file_count,
                            const std::function<std::string(const std::string&)>& rewrite) {
  int file_count = 0;
  for (const auto& entry :
       std::filesystem::directory_iterator(format_v1_directory / subdirectory)) {
    SCOPED_TRACE(entry.path());
    const std::string text = read_text(entry.path());
    expect_values_preserved(Json::parse(text), rewrite(text));
    ++file_count;
  }
  EXPECT_EQ(file_count, expected_file_count);
}

TEST(FormatV1, ReportsKeepEveryValue) {
  expect_files_preserved("reports", 6,
                         [](const std::string& text) { return to_json(parse_report(text)); });
}

TEST(FormatV1, EdgeCasesKeepEveryValue) {
  expect_files_preserved("edge_cases", 4,
                         [](const std::string& text) { return to_json(parse_edge_case(text)); });
}

TEST(FormatV1, CasesKeepEveryValue) {
  const std::filesystem::path path = format_v1_directory / "cases/sweep.json";
  const Json saved = Json::parse(read_text(path));
  const std::vector<Case> cases = load_cases(path);
  ASSERT_EQ(cases.size(), saved.size());
  for (size_t i = 0; i < cases.size(); ++i) {
    expect_values_preserved(saved[i], to_json(cases[i]));
  }
}

}  // namespace
}  // namespace shardcheck
